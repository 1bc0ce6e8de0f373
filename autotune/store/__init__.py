"""The database of measurements (docs/reference/database.md)."""

from autotune.store.reader import find_machine, read, read_if_any, sweep_plan
from autotune.store.writer import Store

__all__ = ["Store", "find_machine", "read", "read_if_any", "sweep_plan"]
