"""Compiling in other processes. LLVM has one global lock, leaks a little, and aborts when an assertion fails.

Each of joblib's workers is a thread that compiles in a forked child. Its pool of processes would be shared with the
application's own, cannot start from a daemon, would outlive a `kill -9`, and is no pool at all for one job.
"""

from collections.abc import Iterable, Sequence

import joblib

from autotune.jit.cache import CodeCache
from autotune.jit.compiler import object_code, with_callees
from autotune.jit.function import Routine
from autotune.tuning.isolation import Beat, Died, isolated

_MOST_WORKERS = 8
_PATIENCE_S = 60  # for one routine, which usually takes a twentieth of a second


class Workers:
    """They fill `cache`, and exist only while `compile` runs, so they disturb no timing."""

    def __init__(self, cache: CodeCache, cores: int) -> None:
        self.cache, self._count = cache, min(cores, _MOST_WORKERS)
        self._failures: dict[str, str] = {}

    def compile(self, kernels: Iterable[Routine]) -> None:
        routines = with_callees(kernels).values()
        missing = [r for r in routines if r.symbol not in self._failures and not self.cache.has(r.symbol)]
        if count := min(len(missing), self._count):
            shares = (joblib.delayed(self._compile)(missing[start::count]) for start in range(count))
            joblib.Parallel(count, backend="threading")(shares)

    def failure(self, kernels: Iterable[Routine]) -> str | None:
        return next((self._failures[symbol] for symbol in with_callees(kernels) if symbol in self._failures), None)

    def _compile(self, routines: Sequence[Routine], is_second_try: bool = False) -> None:
        """A death counts against a routine only if it happens again alone: it may have come from outside."""

        def work(beat: Beat) -> list[dict[str, str]]:
            results = []
            for routine in routines:
                try:
                    results.append({"code": object_code(routine, self.cache.target).hex()})
                except RuntimeError as error:
                    results.append({"failure": str(error)})
                beat()
            return results

        try:
            results = isolated(work, _PATIENCE_S) if routines else []
        except Died as death:
            if death.status == "out_of_memory":
                raise death.for_lack_of_memory("the compiler") from None
            if is_second_try:
                self._failures[routines[0].symbol] = f"the compiler failed: {death}"
            else:
                place = min(death.beats, len(routines) - 1)
                self._compile([routines[place]], is_second_try=True)
                self._compile([*routines[:place], *routines[place + 1 :]])
            return
        for routine, result in zip(routines, results, strict=True):
            if "code" in result:
                self.cache.objects[routine.symbol] = bytes.fromhex(result["code"])
            else:
                self._failures[routine.symbol] = result["failure"]
