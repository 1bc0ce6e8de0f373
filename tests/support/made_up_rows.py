"""Made-up rows for the database's tests, and the `winners` view checked against a computation of its own."""

import itertools
import json
import random
import sqlite3
from collections import defaultdict
from contextlib import closing
from dataclasses import asdict, replace

from autotune import Database
from autotune.core.machine import Machine, PeakRates
from autotune.core.problem import Config, SizedProblem, parse_chain
from autotune.core.trial import Trial
from autotune.kernels.registry import ALGORITHMS, refusal
from autotune.store import Store, read, schema
from autotune.store.sweeps import SweepPoint, SweepResult

ZEN = Machine("Example Zen", "znver3", "avx2", ("avx2", "fma"), 32, 512, 32768, 2)
BIG_ZEN = replace(ZEN, cpu="Example Zen Pro", cores=8)
ARM = Machine("Other Arm", "neoverse-n1", "neon", ("neon",), 64, 1024, 0, 4)
MACHINES = ZEN, BIG_ZEN, ARM
WIDE, DEPTHWISE, POINTWISE, STRIDED, UNTRIED = (
    SizedProblem(parse_chain(text))
    for text in (
        "1x64x56x56->64 k3x3 p1",
        "1x32x28x28->32 k3x3 p1 g32",
        "1x32x28x28->16 k1x1",
        "1x16x27x27->16 k3x3 s3",
        "1x8x9x9->8 k3x3",
    )
)
FUSED = SizedProblem.joining([DEPTHWISE, POINTWISE])
MEASURED = WIDE, replace(WIDE, residual=True), DEPTHWISE, POINTWISE, STRIDED, FUSED
ODD_NAME = "=1+1'); DROP TABLE _trial; --\x1b[2J"
NETWORKS = {
    "resnet18": [("a", WIDE), ("b", MEASURED[1]), ("c", WIDE), ("d", STRIDED), ("e", UNTRIED)],
    ODD_NAME: [(ODD_NAME, DEPTHWISE), ("1e3", POINTWISE), ("z", WIDE)],
}


def timed(algorithm, time_ms, problem=WIDE, block=1, **changes):
    config = Config.of(algorithm, {"block": block}, 1)
    trial = Trial(problem, config, ALGORITHMS[algorithm].version, "ok", "", time_ms, 0.01, 9)
    return replace(trial, **{"energy_mj": 3.0, "energy_source": "estimated", **changes})


def random_trials(seed=0, count=400):
    rng = random.Random(seed)
    for _ in range(count):
        name = rng.choice(list(ALGORITHMS))
        config = Config.of(name, {"block": rng.randrange(6)}, rng.choice((1, 2)))
        key = rng.choice(MEASURED), config, ALGORITHMS[name].version - (rng.random() < 0.2)
        ms = rng.uniform(1, 1.4)
        figures = ms, 0.01, 9, rng.uniform(1, 1.1), 1.0, 15 * ms, "estimated"
        machine, luck = rng.choice(MACHINES), rng.random()
        failure = "crashed" if luck < 0.07 else "out_of_memory"
        yield machine, Trial(*key, failure) if luck < 0.1 else Trial(*key, "ok", "", *figures)


def fill(path, trials):
    with Store(path) as store:
        for name, layers in NETWORKS.items():
            store.add_network(name, layers)
        for machine, trial in trials:
            store.add(machine, trial)
        store.add_limits(ZEN, PeakRates(100, 50, 10, 20))
        for machine, network in (ZEN, "resnet18"), (ARM, ODD_NAME):
            result = SweepResult(0, 1000, 2.0, 1.0, 10.0, "estimated", "", None, None, "{}", None, None)
            store.add_sweep(machine, SweepPoint(network, "digest", "{}", 1, 1, "direct"), result)
    return Database(path)


def edit(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def first_format_copy(source, path):
    edit(path, schema._migrations()[0].read_text())
    columns = {table: '", "'.join(names) for table, names in schema.first_columns().items()}
    copies = "".join(f'INSERT INTO {table} SELECT "{names}" FROM source.{table};' for table, names in columns.items())
    edit(path, f"ATTACH '{source}' AS source; {copies} PRAGMA user_version = 1")
    edit(path, f"PRAGMA application_id = {int.from_bytes(b'CvAt')}")


def is_current(trial):
    return trial.generator == ALGORITHMS[trial.config.algorithm].version


def usable(trials):
    current = [trial for trial in trials if is_current(trial)]
    faulty = [(trial.config.algorithm, trial.config.knobs) for trial in current if trial.status == "crashed"]
    current = [trial for trial in current if trial.status == "ok"]
    return [trial for trial in current if (trial.config.algorithm, trial.config.knobs) not in faulty]


def expected_winners(trials, problem):
    for threads in {trial.config.threads for trial in trials} or [None]:
        best = {}
        for trial in sorted(usable(trials), key=lambda trial: -trial.steady_time_ms):
            if trial.config.threads == threads and not refusal(trial.config.algorithm, problem):
                best[trial.config.algorithm] = trial
        times = {name: trial.steady_time_ms for name, trial in best.items()}
        close = [name for name, ms in times.items() if ms <= 1.03 * min(times.values())]
        for name in ALGORITHMS:
            own = [trial for trial in trials if (trial.config.algorithm, trial.config.threads) == (name, threads)]
            row = dict.fromkeys(("rival", "margin", "speedup_over_direct", "params", "steady_time_ms", "energy_mj"))
            row |= asdict(problem.shape) | {
                "outcome": "not applicable" if refusal(name, problem) else "not measured",
                "trials": sum(map(is_current, own)),
                "failures": sum(is_current(trial) and trial.status != "ok" for trial in own),
                "outdated": sum(not is_current(trial) for trial in own),
            }
            if name in best:
                rival = min(set(times) - {name}, key=times.get, default=None)
                row |= {
                    "outcome": "won" if close == [name] else "tied" if name in close else "lost",
                    "rival": rival,
                    "margin": rival and times[rival] / times[name] - 1,
                    "speedup_over_direct": times["direct"] / times[name] if "direct" in times else None,
                    "params": json.dumps(best[name].config.params),
                    "steady_time_ms": times[name],
                    "energy_mj": best[name].energy_mj,
                }
            if reason := refusal(name, problem):
                row["reason"] = reason
            yield (threads, name), row


def check_winners(db):
    stored = read(db.path)
    groups = defaultdict(list)
    for machine, trial in stored.trials:
        groups[machine.fingerprint, trial.problem].append(trial)
    problems = {*(problem for _, problem in groups), *itertools.chain(*stored.networks.values())}
    expected = {
        (machine["machine"], problem.shape_text, problem.residual, *key): row
        for machine, problem in itertools.product(db.sql("SELECT machine FROM machines"), problems)
        for key, row in expected_winners(groups[machine["machine"], problem], problem)
    }
    rows = db.sql("SELECT * FROM winners")
    assert len(rows) == len(expected)
    for row in rows:
        wanted = expected.pop(tuple(row[name] for name in ("machine", "shape", "residual", "threads", "algorithm")))
        assert {name: row[name] for name in wanted} == wanted
        assert (row["reason"] is None) == (row["steady_time_ms"] is not None)
    return rows
