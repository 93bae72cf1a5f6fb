"""`prune`: a plan is made, and is then shown or carried out."""
