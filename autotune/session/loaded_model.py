"""A model and its plan on this machine."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autotune.compiler.executable import Executable
from autotune.core.problem import Assignment, checked_threads
from autotune.errors import AutotuneError, report_misfit
from autotune.files.access import StrPath
from autotune.graph.model import Model, ModelLike, load_model
from autotune.graph.ops import Graph
from autotune.graph.sample_inputs import Feed, SampleFeeds, made_up_feed
from autotune.graph.shapes import Shape
from autotune.graph.sizes import InputSize, input_shapes
from autotune.jit.host import Host, this_machine
from autotune.jit.target import Target, host_target
from autotune.plan import folder
from autotune.plan.matching import PlanMatcher
from autotune.plan.narrowed import in_float32, narrowings_of
from autotune.plan.plan import Plan, TunedSize, plan_from
from autotune.plan.precision import Precision
from autotune.system import cores, sysfs
from autotune.system.affinity import CpuList, checked_cpus, pinned
from autotune.system.backends import SYSTEM


class LoadedModel:
    """With `is_strict`, a plan that is missing or does not fit is an error. With `host`, it is for another machine."""

    def __init__(
        self,
        model: ModelLike | Model,
        plan: Plan | StrPath | None,
        threads: int | None,
        weights: StrPath | None,
        cpus: CpuList | None = None,
        is_strict: bool = False,
        host: Host | None = None,
    ) -> None:
        if is_strict and plan is None:
            raise AutotuneError("strict mode needs a plan: give one, or run tune-network to make it")
        self._misfit = functools.partial(report_misfit, is_strict=is_strict)
        target = host.target if host else host_target()
        self.model = load_model(model, weights)
        self.cpus = checked_cpus(cpus)
        threads = None if threads is None else checked_threads(threads)
        self.plan = plan_from(self._from_folder(plan, threads, target), "plan")
        is_for_this_cpu = self.plan is not None and (host or Host.detect(target)).has_cpu_of(self.plan.machine)
        self.lost_precision = ""  # why a plan that narrows layers runs in float32, if it does
        if self.plan and self.plan.precision:
            self._take_precision(self.plan, is_for_this_cpu)
        ours = self.plan if is_for_this_cpu else None
        self.cpus = None if host else self.cpus or self._planned_cpus(ours)
        with pinned(self.cpus):
            self.host = host or Host.detect(target)
            machine = self.host.machine
            self.threads = self._thread_limit(ours, threads, machine.cores)
        if ours and ours.machine.core_type and not machine.has_cores_of(ours.machine):
            here = repr(machine.core_type) if machine.core_type else "others"
            self._misfit(
                f"the plan was tuned on cores of type {ours.machine.core_type!r}, but runs on {here}: set cpus"
            )
        self._is_frugal = ours is not None and ours.objective != "time"
        self.matcher = PlanMatcher(self.plan, self.threads, target, machine, is_strict)

    def _take_precision(self, plan: Plan, is_for_this_cpu: bool) -> None:
        """Narrow the model's layers as the plan says, or else drop that part of the plan."""
        narrowings = narrowings_of(plan)
        if not narrowings or plan.precision is None:
            return
        if not is_for_this_cpu:
            reason = "its types were chosen on another CPU"
        elif (plan.digest, plan.precision.weights) != (self.model.digest, self.model.weights_digest):
            reason = "its scales were calibrated for other weights"
        else:
            self.model = replace(self.model, narrowings=narrowings)
            return
        self._misfit(f"the plan runs in float32, since {reason}: run tune-network on this model here, with --max-error")
        self.plan, self.lost_precision = in_float32(plan), reason

    def _from_folder(self, plan: Plan | StrPath | None, threads: int | None, target: Target) -> Plan | StrPath | None:
        if plan is None or isinstance(plan, Plan) or not folder.is_folder(plan):
            return plan
        with pinned(self.cpus):
            machine = this_machine(target)
        if (found := folder.found_in(plan, machine, self.model.label, self.model.digest, threads)) is None:
            self._misfit(f"{folder.none_fits(plan, machine)}: using defaults. Run tune-network here")
        return found

    def sizes(self, batch_size: int | None, sizes: Sequence[InputSize]) -> list[dict[str, Shape]]:
        """Those that a user asks for, or else the expected ones."""
        expected = [] if sizes or batch_size is not None else self.expected_shapes()
        return expected or input_shapes(self.model, batch_size, sizes)

    def samples(
        self, path: StrPath | None, batch_size: int | None = None, size: InputSize | None = None
    ) -> SampleFeeds:
        """Those that `path` holds, or else one that is made up. Of images, one batch stands for all."""
        sizes = [] if size is None else [size]
        if path is not None:
            from autotune.datasets.feeds import FeedRequest, read_dataset  # it loads Pillow, which serving never needs

            request = FeedRequest(batch_size, sizes, self.expected_shapes(), most_images=1)
            return read_dataset(path, self.model, request).samples
        feed = made_up_feed(self.model, self.sizes(batch_size, sizes)[0], np.random.default_rng(0))
        return SampleFeeds.of(self.model, [feed])

    def feeds(self, path: StrPath | None, batch_size: int | None = None, size: InputSize | None = None) -> list[Feed]:
        return self.samples(path, batch_size, size).feeds

    @property
    def precision(self) -> Precision | None:
        """The plan's, if any layer runs narrowed."""
        return self.plan.precision if self.plan and self.model.narrowings else None

    @property
    def tuned_sizes(self) -> list[TunedSize]:
        """Those of the plan's sizes that the model takes."""
        return [
            size
            for size in (self.plan.sizes if self.plan else ())
            if all(port.name in size.inputs and port.fits(size.inputs[port.name]) for port in self.model.inputs)
        ]

    @property
    def ranged_size(self) -> TunedSize | None:
        """The one that was tuned to serve a range of sizes."""
        return next((size for size in self.tuned_sizes if size.ranges), None)

    def expected_shapes(self) -> list[dict[str, Shape]]:
        """The input sizes that the plan or the model tells of."""
        ports = self.model.inputs
        tuned = [{port.name: size.inputs[port.name] for port in ports} for size in self.tuned_sizes]
        shapes = {port.name: shape for port in ports if (shape := port.default_shape()) is not None}
        is_fixed = all(isinstance(extent, int) for port in ports for extent in port.shape)
        return tuned or ([shapes] if len(shapes) == len(ports) and (is_fixed or self.plan) else [])

    def choices(self, graph: Graph, is_first: bool) -> Assignment:
        """The choices for a region's layers. Only the first region of a plan for fixed sizes must have a tuned size."""
        if not is_first and self.plan and self.plan.partial:  # which lists no later region
            return self.matcher.fitted(graph.problems, graph.chains)
        is_in_range = not is_first or self.ranged_size is not None
        return self.matcher.choose(graph.problems, graph.chains, expects_other_sizes=is_in_range)

    def executable(self, graph: Graph, assignment: Assignment) -> Executable:
        return Executable(graph, assignment, self.threads, self.host.target, self._is_frugal)

    def _planned_cpus(self, plan: Plan | None) -> tuple[int, ...] | None:
        """A plan never widens the caller's own affinity."""
        if plan is None or plan.cpus is None:
            return None
        usable = SYSTEM.allowed_cpus().intersection(plan.cpus)
        if len(usable) < len(set(plan.cpus)):
            way = f"using {sysfs.cpus_text(usable)}" if usable else "not pinning it"
            self._misfit(
                f"the plan is for processors {sysfs.cpus_text(plan.cpus)}, which this process may not all use: {way}"
            )
        return tuple(sorted(usable)) or None

    def _thread_limit(self, plan: Plan | None, threads: int | None, usable: int) -> int:
        if plan is None:
            return cores.default_threads() if threads is None else threads
        most = max([plan.threads, *(layer.threads for layer in plan.layers)])
        wanted = threads or most
        if min(wanted, most) > usable:
            self._misfit(
                f"the plan has {most} threads, but only {usable} of the cores can be used: capping its threads"
            )
        return min(wanted, usable)
