"""Object code loaded into this process."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm

from autotune.jit.cache import CodeCache
from autotune.jit.compiler import target_machine, with_callees
from autotune.jit.function import Routine
from autotune.jit.shelter import sheltered
from autotune.jit.target import Target


class Library:
    """Routines, ready to call. Their addresses hold for as long as this object lives."""

    def __init__(self, routines: Iterable[Routine], cache: CodeCache) -> None:
        self._load({symbol: cache.get(routine) for symbol, routine in with_callees(routines).items()}, cache.target)

    def address(self, routine: Routine) -> int:
        return self._addresses[routine.symbol]

    @sheltered
    def _load(self, objects: Mapping[str, bytes], target: Target) -> None:
        # The engine takes its target machine with it when it goes, so it gets one of its own.
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target))
        # Not at exit, when another thread may still be inside the code.
        weakref.finalize(self, _unload, engine).atexit = False
        for code in objects.values():
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        self._addresses: dict[str, int] = {symbol: engine.get_function_address(symbol) for symbol in objects}


@sheltered
def _unload(engine: Any) -> None:
    engine.close()
