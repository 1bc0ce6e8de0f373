"""What `tune-network` prints at the end."""

from collections.abc import Iterator

from autotune.cli.output.plan import machine_line, network_line, precision_lines
from autotune.tuning.result import TuningResult
from autotune.tuning.select.end_to_end import Verdict


def summary(outcome: TuningResult, path: str, names_machine: bool = False) -> Iterator[str]:
    if names_machine:
        yield machine_line(outcome.plan.machine)
    for size, verdict in zip(outcome.plan.sizes, outcome.verdicts, strict=True):
        yield network_line(size)
        if verdict:
            yield verdict_line(verdict, outcome.plan.objective)
    yield from precision_lines(outcome.plan)
    for op_type, share in outcome.numpy_shares.items():
        yield f"{op_type} runs in NumPy and takes {share:.0%} of the time"
    failed = f", of which {outcome.failed} failed" if outcome.failed else ""
    early = " Nothing was left to gain." if outcome.ended_early else ""
    yield f"Measured {outcome.measured} candidates{failed}, and reused {outcome.reused}.{early} The plan is in {path}"


def verdict_line(verdict: Verdict, objective: str) -> str:
    baseline = verdict.baseline
    margin = verdict.margin
    if margin is None:
        return f"No layer has a clearly better choice than the {baseline}'s, so that stays"
    if margin.is_win:
        ending = "which wins"
    elif margin.is_loss:
        ending = f"so the {baseline} stays"
    else:
        ending = f"a tie, so the {baseline} stays"
    span = "95% interval" if margin.has_interval else "range"
    return (
        f"The {baseline} takes {margin.median:+.1%} {objective} ({span} {margin.low:+.1%} to {margin.high:+.1%}, "
        f"{margin.rounds} rounds) against the search's best, {ending}"
    )
