"""Where the file is that loads this package into an interpreter which lacks it."""

import os

BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
LAUNCHER = os.path.join(BOOT_FOLDER, "sitecustomize.py")


def child_command(python: str, module: str, *arguments: str, flags: tuple[str, ...] = ()) -> list[str]:
    """Calls `main()` of `module`, which is named from the top of this package."""
    return [python, *flags, LAUNCHER, module, *arguments]
