"""Measure the training shapes on this machine, and add the rows to its archive in `measurements/`.

The current model says where to look closely, and random picks show it where it is wrong.
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from autotune.core.problem import SizedProblem
from autotune.core.trial import DISTURBED, Trial
from autotune.costmodel.candidate_set import CandidateSet
from autotune.costmodel.candidates import Candidate
from autotune.costmodel.hardware import Hardware
from autotune.costmodel.model import cpu_label
from autotune.costmodel.model_file import shipped_model
from autotune.costmodel.space import Space
from autotune.jit.host import Host, this_machine
from autotune.jit.target import host_target
from autotune.kernels.registry import is_current
from autotune.runtime import peak_rates
from autotune.system import cores
from autotune.tuning.batches import CandidateBatch
from autotune.tuning.measure.layer_runner import LayerRunner
from autotune.tuning.measure.sandbox import Sandbox
from autotune.tuning.search.history import History
from models import archive
from models.shapes import NETWORKS, made_up, network_layers, others

_HEAT = 12
_COLD_FLOATS = 2**24  # the weights of a network of middling size


def survey(
    pool: CandidateSet, bench: LayerRunner, earlier: Sequence[Trial], random: np.random.Generator
) -> Iterator[Trial]:
    """At each thread count: hopeful candidates, random ones if the problem is new, and then the best once more."""
    record = History()
    times = dict[int, list[float]]()
    space = pool.space
    families = {
        threads: [pool.family(name, threads) for name in space.algorithms_for(pool.problem)]
        for threads in dict.fromkeys((space.thread_counts[-1], 1))
    }

    def note(candidate: Candidate, trial: Trial) -> None:
        if trial.status != "ok":
            raise SystemExit(f"{trial.config} failed on {trial.problem.shape_text}: {trial.detail}")
        record.add(candidate, trial)
        times.setdefault(pool.add_all([candidate.config])[0], []).append(trial.steady_time_ms)

    def hopeful(threads: int) -> list[int]:
        scores = pool.prediction.mean + pool.prediction.stddev * random.standard_normal(len(pool.candidates)) / 2
        left = [sorted((p for p in family if p not in times), key=scores.__getitem__) for family in families[threads]]
        rest = sorted((place for family in left for place in family[1:]), key=scores.__getitem__)
        return [*(family[0] for family in left if family), *rest][:_HEAT]

    def anything(threads: int) -> list[int]:
        draws = (int(random.choice(family)) for family in families[threads] * _HEAT if family)
        return list(dict.fromkeys(place for place in draws if place not in times))[:_HEAT]

    def best(threads: int) -> list[int]:
        ours = (place for place in times if pool.candidates[place].config.threads == threads)
        return sorted(ours, key=lambda place: float(np.median(times[place])))[:_HEAT]

    for trial in earlier:
        place = pool.add(trial.config)
        if place is not None:
            note(pool.candidates[place], trial)
    for stage in (hopeful, best) if earlier else (hopeful, anything, hopeful, best):
        heats = {threads: [pool.candidates[place] for place in stage(threads)] for threads in families}
        batches = [CandidateBatch(heat, record.reference(threads)) for threads, heat in heats.items() if heat]
        for measured in bench.measure(batches, math.inf):
            for candidate, trial in measured:
                if trial.status != DISTURBED:
                    note(candidate, trial)
                    yield trial


def workload(networks: Sequence[str], count: int, other_count: int) -> dict[SizedProblem, int]:
    """Each problem, with how many floats of weights keep its own cold."""
    found: dict[SizedProblem, int] = {}
    for layers, chains in map(network_layers, networks):
        for problem in (*(problem for _, problem in layers), *chains):
            found.setdefault(problem, sum(each.shape.weight_count for _, each in layers) * 3 // 2)
    return dict.fromkeys([*made_up(count), *others(other_count)], _COLD_FLOATS) | found


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    arguments.add_argument("--networks", nargs="*", default=NETWORKS)
    arguments.add_argument("--made-up", type=int, default=380, help="how many seeded shapes")
    arguments.add_argument("--others", type=int, default=148, help="how many of other kinds and types")
    arguments.add_argument("--only-new", action="store_true", help="skip the shapes that have rows")
    options = arguments.parse_args()
    target = host_target()
    machine = this_machine(target)
    space = Space.load(target, cores.default_threads())
    hardware = Hardware.of(machine, target)
    random = np.random.default_rng()
    sandbox = Sandbox(Host(target, machine))
    path = Path(__file__).parent / "measurements" / f"{cpu_label(hardware).replace(' ', '-')}.json.xz"
    measured = peak_rates.measure(machine, sandbox.local.thread_pool, sandbox.cache)
    trials = list[Trial]()
    if path.exists():
        old = archive.load(path)
        if old.machine != machine:
            raise SystemExit(f"{path} is from another machine with this CPU: rename it")
        measured = measured.best_of(old.limits)
        trials = [trial for trial in old.trials if is_current(machine, trial)]
    problems = workload(options.networks, options.made_up, options.others)
    if options.only_new:
        known = {trial.problem for trial in trials}
        problems = {problem: cold for problem, cold in problems.items() if problem not in known}
    try:
        with sandbox, threadpool_limits(1):
            for problem, cold in tqdm(problems.items(), unit="shape", mininterval=5):
                pool = CandidateSet(problem, space, hardware, shipped_model())
                earlier = [trial for trial in trials if trial.problem == problem]
                trials += list(survey(pool, LayerRunner(sandbox, cold, 0), earlier, random))
    finally:
        archive.save(archive.Archive(machine, measured, trials), path)


if __name__ == "__main__":
    main()
