"""What `tune-network` prints at the end."""

from collections import Counter

from autotune.plan import Plan, PlanLayer, TunedSize
from autotune.report.tables import render

_COLUMNS = "layer shape algorithm threads time_ms gflops energy_mj energy_source runner_up margin_percent group".split()  # noqa: SIM905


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
    figures = _rounded(layer.time_ms), gflops, _rounded(layer.energy_mj), layer.energy_source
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


def _rounded(figure: float | None) -> float | None:
    return None if figure is None else float(f"{figure:.3g}")


def network_line(size: TunedSize) -> str:
    inputs = ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in size.inputs.items())
    if not size.time_ms or not size.default_time_ms:
        return f"Whole network ({inputs}): not timed"
    return (
        f"Whole network ({inputs}): {size.time_ms:.4g} ms tuned, {size.default_time_ms:.4g} ms by the untuned default "
        f"({size.default_time_ms / size.time_ms:.2f}x), {size.energy_mj:.4g} mJ ({size.energy_source})"
    )
