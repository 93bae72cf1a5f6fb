"""A module that is loaded by its path, and is never in `sys.modules`."""

RATE = 1.0


def scaled(x):
    return x * globals()["RATE"]
