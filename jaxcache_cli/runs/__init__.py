"""The journal of a run: what its processes write as they go, and how that is read back."""
