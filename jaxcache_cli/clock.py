"""A `time` module of our own. A program's tests may script or freeze the one that everybody imports."""

import importlib.machinery
import importlib.util

TYPE_CHECKING = False
if TYPE_CHECKING:
    import time
else:
    time = importlib.util.module_from_spec(importlib.machinery.BuiltinImporter.find_spec("time"))
    importlib.machinery.BuiltinImporter.exec_module(time)

__all__ = ["time"]
