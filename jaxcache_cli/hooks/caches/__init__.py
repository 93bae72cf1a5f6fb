"""The cache that JAX's directory names, as the hooks read and write it."""
