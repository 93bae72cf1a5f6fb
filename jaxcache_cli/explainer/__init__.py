"""Says why a request missed, how two keys differ, and where a run's time went."""
