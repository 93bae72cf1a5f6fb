"""What JAX does with a call before it asks for an executable, and what it remembers of earlier ones."""
