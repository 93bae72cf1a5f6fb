"""The components of a key: how they are recorded, described, compared and rewritten."""
