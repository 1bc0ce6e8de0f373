"""What `tune-network` prints at the end."""

from collections import Counter
from collections.abc import Iterator

from autotune.plan import Plan, PlanLayer, TunedSize
from autotune.report.tables import render, rounded
from autotune.tuning.finals import Verdict
from autotune.tuning.outcome import Outcome

_COLUMNS = (
    *("layer", "shape", "algorithm", "threads", "time_ms", "time_source", "gflops", "energy_mj", "energy_source"),
    *("runner_up", "margin_percent", "group"),
)


def layer_table(plan: Plan, format: str) -> str:
    """Layers that run fused share a group, and each shows the whole group's figures."""
    flops: Counter[int | None] = Counter()
    for layer in plan.layers:
        flops[layer.group] += layer.shape.flops
    rows = (_row(layer, layer.shape.flops if layer.group is None else flops[layer.group]) for layer in plan.layers)
    return render(_COLUMNS, rows, format)


def _row(layer: PlanLayer, flops: int) -> list[object]:
    gflops = round(flops / layer.time_ms / 1e6, 1) if layer.time_ms else None
    margin = None if layer.margin is None else round(100 * layer.margin)
    figures = rounded(layer.time_ms), layer.time_source, gflops, rounded(layer.energy_mj), layer.energy_source
    return [
        layer.name,
        str(layer.shape),
        layer.algorithm,
        layer.threads,
        *figures,
        layer.runner_up,
        margin,
        layer.group,
    ]


def summary(outcome: Outcome, path: str) -> Iterator[str]:
    for size, verdict in zip(outcome.plan.sizes, outcome.verdicts, strict=True):
        yield _network_line(size)
        if verdict:
            yield verdict_line(verdict, outcome.plan.objective)
    for op_type, share in outcome.numpy_shares.items():
        yield f"{op_type} runs in NumPy and takes {share:.0%} of the time"
    failed = f", of which {outcome.failed} failed" if outcome.failed else ""
    early = " Nothing was left to gain." if outcome.ended_early else ""
    yield f"Measured {outcome.measured} candidates{failed}, and reused {outcome.reused}.{early} The plan is in {path}"


def verdict_line(verdict: Verdict, objective: str) -> str:
    holder, margin = verdict.holder, verdict.margin
    if margin is None:
        return f"No layer has a clearly better choice than the {holder}'s, so that stays"
    ending = "which wins" if margin.is_win else f"{'so' if margin.is_loss else 'a tie, so'} the {holder} stays"
    span = "95% interval" if margin.has_interval else "range"
    return (
        f"The {holder} takes {margin.median:+.1%} {objective} ({span} {margin.low:+.1%} to {margin.high:+.1%}, "
        f"{margin.rounds} rounds) against the search's best, {ending}"
    )


def _network_line(size: TunedSize) -> str:
    inputs = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in size.inputs.items())
    if not size.time_ms or not size.default_time_ms:
        return f"Whole network ({inputs}): not timed"
    return (
        f"Whole network ({inputs}): {size.time_ms:.4g} ms tuned, {size.default_time_ms:.4g} ms by the untuned default "
        f"({size.default_time_ms / size.time_ms:.2f}x), {size.energy_mj:.4g} mJ ({size.energy_source})"
    )
