"""How far the outputs of a plan that narrows layers are from float32's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune.datasets.presets import ImageOptions
from autotune.errors import AutotuneError
from autotune.files.access import StrPath
from autotune.graph.sample_inputs import Feed
from autotune.plan.precision import Accuracy
from autotune.session.loaded_model import LoadedModel
from autotune.session.session import Session
from autotune.tools.plans.check import read_for
from autotune.tuning.precision.scoring import Float32Outputs, NamedOutputs


def check_precision(
    loaded_model: LoadedModel, inputs: StrPath | None, images: ImageOptions, tolerance: float | None
) -> tuple[Accuracy, float]:
    """The errors, and the bound on them: `tolerance`, or else the plan's own."""
    precision = loaded_model.plan.precision if loaded_model.plan else None
    if precision is None:
        raise AutotuneError(f"the plan would run in float32, since {loaded_model.lost_precision}: tune it again")
    if inputs is None:
        raise AutotuneError("this plan's error holds only for real samples: give some with --inputs")
    bound = precision.max_error if tolerance is None else tolerance
    if bound is None:
        raise AutotuneError(
            "this plan bounds a drop, and not an error: give --tolerance, or use 'autotune run --truth'"
        )
    dataset = read_for(loaded_model, inputs, images)
    if dataset.images and precision.images not in (None, dataset.images.label):
        raise AutotuneError(
            f"the plan was calibrated on images with {precision.images}, but these have {dataset.images.label}: "
            "give the options for images that tuning had"
        )
    feeds = dataset.samples.feeds
    plain = LoadedModel(replace(loaded_model.model, narrowings={}), None, loaded_model.threads, None, loaded_model.cpus)
    return Float32Outputs(_outputs(plain, feeds), range(len(feeds))).accuracy(_outputs(loaded_model, feeds)), bound


def _outputs(loaded_model: LoadedModel, feeds: Sequence[Feed]) -> Iterator[NamedOutputs]:
    names = [port.name for port in loaded_model.model.outputs]
    with Session._of(loaded_model) as session:
        for feed in feeds:
            yield dict(zip(names, session.run(None, feed), strict=True))
