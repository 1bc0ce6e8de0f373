"""What `tune-network` prints at the end."""

from collections.abc import Iterator

from autotune.cli.output.plan import machine_line, network_line, precision_lines
from autotune.system.backends import SYSTEM
from autotune.tuning.measure.paired import Margin
from autotune.tuning.result import TuningResult
from autotune.tuning.select.end_to_end import Verdict


def summary(outcome: TuningResult, path: str, model: str, names_machine: bool = False) -> Iterator[str]:
    if names_machine:
        yield machine_line(outcome.plan.machine)
    for size, verdict in zip(outcome.plan.sizes, outcome.verdicts, strict=True):
        yield network_line(size)
        if verdict:
            yield from verdict_line(verdict, outcome.plan.objective).splitlines()
    yield from precision_lines(outcome.plan)
    for op_type, share in outcome.numpy_shares.items():
        yield f"{op_type} runs in NumPy and takes {share:.0%} of the time"
    failed = f", of which {outcome.failed} failed" if outcome.failed else ""
    early = " Nothing was left to gain." if outcome.ended_early else ""
    yield f"Measured {outcome.measured} candidates{failed}, and reused {outcome.reused}.{early} The plan is in {path}"
    yield f"Next: {SYSTEM.join_command(_next_command(outcome, path, model))}"


def _next_command(outcome: TuningResult, path: str, model: str) -> list[str]:
    if outcome.plan.sizes:
        return ["autotune", "bench", model, "--plan", path]
    return ["autotune", "report", path]  # a list of shapes has no network to run


def verdict_line(verdict: Verdict, objective: str) -> str:
    baseline = verdict.baseline
    margin = verdict.margin
    if margin is None:
        return f"Nothing was gained: no layer has a clearly better choice than the {baseline}'s"
    change = f"changes the {objective} by {_change(margin, f' against the {baseline}')}"
    if margin.is_win:
        return f"The gain is sure: this plan {change}"
    if verdict.layers_margin:
        layers = "1 layer" if verdict.sure_layers == 1 else f"{verdict.sure_layers} layers"
        sure = f"The gain is sure in {layers}, whose time changes by {_change(verdict.layers_margin)}"
        return f"{sure}\nThe whole network is too close to call: this plan {change}"
    reason = "it is better" if margin.is_loss else "no gain is sure" if margin.has_interval else "rounds were too few"
    return f"The {baseline} stays, as {reason}: the search's best {change}"


def _change(margin: Margin, against: str = "") -> str:
    gain = margin.reversed()
    span = "95% interval" if margin.has_interval else "range"
    return f"{gain.median:+.1%}{against} ({span} {gain.low:+.1%} to {gain.high:+.1%}, from {margin.rounds} rounds)"
