"""What direct mode must know of JAX's insides."""
