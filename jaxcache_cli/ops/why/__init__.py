"""`why`: finds a run, and has the explainer judge each of its misses."""
