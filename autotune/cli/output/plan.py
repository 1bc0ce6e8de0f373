"""A plan as a table of layers, and the lines that go below it."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence

from autotune.cli.output.tables import render
from autotune.core.machine import Machine
from autotune.core.rows import rounded
from autotune.plan.narrowed import narrowings_of
from autotune.plan.plan import Plan, PlanLayer, TunedSize, grouped
from autotune.plan.precision import Interval
from autotune.system import sysfs

_COLUMNS = (
    *("layer", "shape", "algorithm", "threads", "time_ms", "time_source", "gflops", "energy_mj", "energy_source"),
    *("runner_up", "margin_percent", "group"),
)


def layer_table(plans: Sequence[Plan], format: str, names_machines: bool = False) -> str:
    """A row for each layer. Layers that run fused share a group, and each shows the whole group's figures."""
    if names_machines:
        rows = [[plan.machine.fingerprint, *row] for plan in plans for row in _rows(plan, is_exact=False)]
        return render(("machine", *_COLUMNS), rows, format)
    return render(_COLUMNS, [row for plan in plans for row in _rows(plan, is_exact=False)], format)


def detailed_table(plan: Plan, format: str) -> str:
    rows = (
        [number, *row, layer.pinned or (None if format == "table" else False), json.dumps(layer.config.params)]
        for number, (layer, row) in enumerate(zip(plan.layers, _rows(plan, True), strict=True), 1)
    )
    return render(("number", *_COLUMNS, "pinned", "params"), rows, format)


def _rows(plan: Plan, is_exact: bool) -> list[list[object]]:
    flops = {place: problem.flops for problem, unit in grouped(plan.layers) for place in unit}
    return [_row(layer, flops[place], is_exact) for place, layer in enumerate(plan.layers)]


def _row(layer: PlanLayer, flops: int, is_exact: bool) -> list[object]:
    gflops = round(flops / layer.time_ms / 1e6, 1) if layer.time_ms else None
    margin = None if layer.margin is None else round(min(100 * layer.margin, 1e9))
    time_ms, energy_mj = (figure if is_exact else rounded(figure) for figure in (layer.time_ms, layer.energy_mj))
    figures = time_ms, layer.time_source, gflops, energy_mj, layer.energy_source, layer.runner_up, margin
    return [layer.name, layer.problem.shape_text, layer.algorithm, layer.threads, *figures, layer.group]


def facts(plan: Plan) -> Iterator[str]:
    deadline = f" within {plan.max_latency_ms:g} ms" if plan.max_latency_ms else ""
    cpus = f", on processors {sysfs.cpus_text(plan.cpus)}" if plan.cpus else ""
    yield f"{plan.model or 'The model'}: for {plan.objective}{deadline}, with a thread limit of {plan.threads}{cpus}"
    if plan.algorithms:
        yield f"Held to the algorithms {', '.join(plan.algorithms)}"
    yield machine_line(plan.machine)
    yield from map(network_line, plan.sizes)
    yield from precision_lines(plan)


def precision_lines(plan: Plan) -> Iterator[str]:
    """What a plan that was tuned within an error bound gives up, and gains."""
    precision = plan.precision
    if precision is None:
        return
    if not narrowings_of(plan):
        reason = "no narrower type is both faster and within the bound"
        if precision.speedup:
            reason = f"the best plan within the bound ran at {_ranged(precision.speedup, '.2f')} times its speed"
        yield f"It stays in float32: {reason}"
        return
    counts = Counter(layer.dtype.name for layer in plan.layers)
    yield f"Layers: {', '.join(f'{count} in {name}' for name, count in sorted(counts.items()))}"
    if precision.speedup:
        yield f"Speed: {_ranged(precision.speedup, '.2f')} times the float32 plan's"
    if precision.images:
        yield f"Images: {precision.images}. Prepare yours in the same way"
    accuracy = precision.accuracy
    if accuracy is None:
        yield "Error: not measured since the plan was edited. Run 'autotune plan check' with --inputs"
        return
    bound = f", for a bound of {precision.max_error:g}" if precision.max_error else ""
    for name, error in accuracy.errors.items():
        yield f"Error of {name}: {_ranged(error, '.3g')} on {accuracy.samples} held-out feeds{bound}"
    if accuracy.drop:
        bound = "" if precision.max_drop is None else f", for a bound of {precision.max_drop:g}"
        is_open = precision.max_drop is not None and accuracy.drop.high > precision.max_drop
        doubt = ". So few samples cannot rule out more: give more of them to be sure" if is_open else ""
        yield f"Drop: {_ranged(accuracy.drop, '.2g')} points from {accuracy.score or 0:.4g}{bound}{doubt}"


def _ranged(interval: Interval, spec: str) -> str:
    return f"{interval.value:{spec}} (95% interval {interval.low:{spec}} to {interval.high:{spec}})"


def machine_line(machine: Machine) -> str:
    kind = f"{machine.cpu} ({machine.microarchitecture}, {machine.isa})"
    return f"Machine {machine.fingerprint}: {kind}, usable cores: {machine.cores}"


def network_line(size: TunedSize) -> str:
    inputs = ", ".join(f"{name} {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in size.inputs.items())
    for name, bounds in (size.ranges or {}).items():
        least, greatest = ("x".join(map(str, shape)) for shape in bounds)
        inputs += f"; {name} from {least} to {greatest}"
    if not size.time_ms:
        return f"Whole network ({inputs}): not timed"
    parts = [f"{size.time_ms:.4g} ms tuned"]
    if size.default_time_ms:
        parts.append(
            f"{size.default_time_ms:.4g} ms by the untuned default ({size.default_time_ms / size.time_ms:.2f}x)"
        )
    if size.energy_mj:
        parts.append(f"{size.energy_mj:.4g} mJ ({size.energy_source})")
    return f"Whole network ({inputs}): {', '.join(parts)}"
