"""Another module of the program."""

import os
import warnings

LR = 0.1
AT_IMPORT = float(os.environ["TRAP_VALUE"])
LAZY = {}


def __getattr__(name):
    if name == "OLD_RATE":
        warnings.warn("use LR", DeprecationWarning, stacklevel=2)
        return 1
    if name in LAZY:
        return LAZY[name]
    raise AttributeError(name)


def scaled(x):
    return x * LR
