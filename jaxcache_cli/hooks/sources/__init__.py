"""The places in which a lookup looks for an executable. `order` lists them."""
