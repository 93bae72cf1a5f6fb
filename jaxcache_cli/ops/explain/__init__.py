"""`explain` and `diff`: what a key is made of, and how two differ."""
