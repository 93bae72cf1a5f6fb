"""Usage: main.py STATE KIND... Runs the cases of each kind, and prints all that could be seen of them as JSON."""

import gc
import importlib
import json
import sys

gc.disable()
import harness  # noqa: E402

gc.freeze()
gc.enable()
for kind in sys.argv[2:]:
    importlib.import_module(f"traps.{kind}")
print(json.dumps({case.name: harness.observe(case) for case in harness.CASES}))
