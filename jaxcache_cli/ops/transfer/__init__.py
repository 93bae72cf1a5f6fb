"""The commands that carry entries to another place."""
