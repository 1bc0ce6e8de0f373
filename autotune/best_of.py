"""A Session's live races, one for each input size, and the plan that they come to."""

from collections.abc import Mapping
from pathlib import Path

from autotune.deployment import Deployment
from autotune.engine.team import Team
from autotune.graph.values import Shape
from autotune.jit.cache import CodeCache
from autotune.plan import Plan
from autotune.predict.hardware import Hardware
from autotune.problem import Lineup
from autotune.tuning.entries import joined
from autotune.tuning.live import LiveRace, Standing

# A race holds four programs until its size has run often enough, and a server may see each size only once.
_MOST_RACES, _MOST_SIZES = 2, 8

Shapes = Mapping[str, Shape | None]
_Key = tuple[tuple[str, Shape | None], ...]


class BestOf:
    def __init__(self, deployment: Deployment, cache_folder: Path) -> None:
        self._deployment, self._cache_folder = deployment, cache_folder
        self._sizes: dict[_Key, LiveRace | Standing] = {}

    @property
    def is_settled(self) -> bool:
        return bool(self._sizes) and not self._races()

    def race(self, shapes: Shapes, team: Team) -> LiveRace | None:
        """The one that serves this size, begun now if there is room for it."""
        key, deployment = _key(shapes), self._deployment
        if key not in self._sizes and len(self._sizes) < _MOST_SIZES and self._races() < _MOST_RACES:
            hardware = Hardware.of(deployment.machine, deployment.target)
            cache = CodeCache(deployment.target, self._cache_folder)
            self._sizes[key] = LiveRace(*deployment.choices(shapes), deployment.threads, hardware, cache, team)
        found = self._sizes.get(key)
        return found if isinstance(found, LiveRace) else None

    def settle(self, shapes: Shapes) -> None:
        self._sizes[_key(shapes)] = _standing(self._sizes[_key(shapes)])

    def winners(self, shapes: Shapes) -> Lineup | None:
        found = self._sizes.get(_key(shapes))
        return found.lineup if isinstance(found, Standing) else None

    def plan(self) -> Plan:
        standings, deployment = list(map(_standing, self._sizes.values())), self._deployment
        layers, sizes = joined([each.layers for each in standings]), tuple(each.size for each in standings)
        return Plan(deployment.machine, layers, deployment.model.label, "time", deployment.threads, sizes)

    def close(self) -> None:
        """Free the programs, and keep what they have shown."""
        self._sizes = {key: _standing(found) for key, found in self._sizes.items()}

    def _races(self) -> int:
        return sum(isinstance(found, LiveRace) for found in self._sizes.values())


def _key(shapes: Shapes) -> _Key:
    return tuple(sorted(shapes.items(), key=lambda item: item[0]))


def _standing(found: LiveRace | Standing) -> Standing:
    return found.standing() if isinstance(found, LiveRace) else found
