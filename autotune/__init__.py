"""A tuner and inference engine for convolutional networks on CPUs.

The names in `__all__` are public. Every module of the package is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from autotune.errors import AutotuneError, AutotuneWarning, missing_library

if TYPE_CHECKING:
    from autotune.adapter.inference_session import InferenceSession
    from autotune.adapter.options import SessionOptions
    from autotune.plan.plan import Plan
    from autotune.session.session import Session
    from autotune.store.database import Database
    from autotune.tools.benchmark.bench import bench
    from autotune.tools.benchmark.profile import profile
    from autotune.tools.study.study import study
    from autotune.tuning.api import tune

__version__ = "0.1.0"
__all__ = [
    "AutotuneError",
    "AutotuneWarning",
    "Database",
    "InferenceSession",
    "Plan",
    "Session",
    "SessionOptions",
    "__version__",
    "bench",
    "profile",
    "study",
    "tune",
]

# Imported on first use: running a plan must not load the tuner, and `--help` must load neither.
_HOMES = {
    "Database": "autotune.store.database",
    "InferenceSession": "autotune.adapter.inference_session",
    "Plan": "autotune.plan.plan",
    "Session": "autotune.session.session",
    "SessionOptions": "autotune.adapter.options",
    "bench": "autotune.tools.benchmark.bench",
    "profile": "autotune.tools.benchmark.profile",
    "study": "autotune.tools.study.study",
    "tune": "autotune.tuning.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    try:
        return getattr(import_module(_HOMES[name]), name)
    except ModuleNotFoundError as error:
        raise missing_library(error) from error


def __dir__() -> list[str]:
    return list(__all__)
