"""What the ranks of a multi-process job arrange among themselves, through JAX's coordination service."""
