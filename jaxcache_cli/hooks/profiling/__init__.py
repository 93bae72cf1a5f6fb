"""Notes where each call spends its time on the way to an executable, and what made JAX go that way."""
