"""The remote, as a program reaches it: through a helper process."""
