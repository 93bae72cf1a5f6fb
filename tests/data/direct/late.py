"""A module that is first imported during a trace."""

import os

VALUE = float(os.environ["TRAP_VALUE"])
