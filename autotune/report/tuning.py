"""What `tune-network` prints at the end."""

from autotune.plan import Plan, PlanLayer, TunedSize
from autotune.report.tables import render

_COLUMNS = "layer shape algorithm threads time_ms gflops energy_mj energy_source runner_up margin_percent".split()  # noqa: SIM905


def layer_table(plan: Plan, format: str) -> str:
    return render(_COLUMNS, map(_row, plan.layers), format)


def _row(layer: PlanLayer) -> list[object]:
    gflops = round(layer.shape.flops / layer.time_ms / 1e6, 1) if layer.time_ms else None
    margin = None if layer.margin is None else round(100 * layer.margin)
    figures = _rounded(layer.time_ms), gflops, _rounded(layer.energy_mj), layer.energy_source
    return [layer.name, str(layer.shape), layer.algorithm, layer.threads, *figures, layer.runner_up, margin]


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
