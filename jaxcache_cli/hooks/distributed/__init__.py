"""A multi-process job: what its ranks arrange among themselves, through JAX's coordination service."""
