"""What direct mode must know of JAX's internals."""
