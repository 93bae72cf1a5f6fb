"""Direct mode's shortcuts, as a cache keeps them."""
