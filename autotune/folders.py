"""Where the package's data and the user's files live."""

import os
from pathlib import Path

import platformdirs

from autotune.files import StrPath

_APPLICATION = "conv-autotune"


def shipped(name: str) -> Path:
    """A data folder: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def database(given: StrPath | None = None) -> StrPath:
    """The one that was given, or else the one that the tuner fills by default."""
    return (_home() or platformdirs.user_data_path(_APPLICATION)) / "tuning.db" if given is None else given


def code_cache(home: Path | None = None) -> Path:
    return (home or _home() or platformdirs.user_cache_path(_APPLICATION)) / "code"


def _home() -> Path | None:
    home = os.environ.get("AUTOTUNE_HOME")
    return Path(home).expanduser() if home else None
