"""The operating systems behind one interface. `SYSTEM` is the one that this process runs on."""

import os
import sys

from autotune.system.backends.interface import OperatingSystem


def _this_system() -> OperatingSystem:
    """With `AUTOTUNE_SYSTEM=posix`, Linux takes the portable path that macOS builds on, so that tests can run it."""
    if sys.platform == "win32":
        from autotune.system.backends.windows import Windows

        return Windows()
    if sys.platform == "darwin":
        from autotune.system.backends.macos import MacOS

        return MacOS()
    if sys.platform == "linux" and os.environ.get("AUTOTUNE_SYSTEM") != "posix":
        from autotune.system.backends.linux import Linux

        return Linux()
    from autotune.system.backends.posix import Posix

    return Posix()


SYSTEM = _this_system()
