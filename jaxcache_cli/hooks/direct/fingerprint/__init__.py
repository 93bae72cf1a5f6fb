"""Reduces all that a trace depends on to a digest, without running any code of the program's."""
