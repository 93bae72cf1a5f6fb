"""Looks at the program's functions and values, and makes the record of a request."""
