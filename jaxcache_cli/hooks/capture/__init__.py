"""Makes the record of a request."""
