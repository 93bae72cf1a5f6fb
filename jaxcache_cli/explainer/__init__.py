"""Says why a request missed, and how two keys differ. It works on values, which only `wording` puts into words."""
