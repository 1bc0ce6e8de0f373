"""Where each tensor lives. Each rule here prevents a wrong answer that nothing would report.

- A padded convolution reads a border, which its input's producer never writes. It clears that first, unless an earlier
  convolution of the same run has done so and the memory has held no other geometry since.
- A tensor that is only copied into a larger one, as by Concat, is placed inside it, and the copy is dropped.
- An input or output that is laid out as NumPy has it is borrowed, not copied. No kernel writes to an input.
  An integer convolution may read a few bytes past its input, so that stays in the arena, where scratch space follows.
- A tensor that is read across its axes, as after a reshape, stays dense.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from autotune.compiler.scheduling import Convolution
from autotune.core.extents import Size, are_known_equal, maximum, typical
from autotune.graph.ops import CopyIn, CopyOut, Map, Op, Reduce, Resample
from autotune.graph.shapes import Shape
from autotune.graph.values import Ref, Tensor
from autotune.kernels.conv.fused import is_depthwise
from autotune.kernels.expression import X
from autotune.kernels.layout import LINE_BYTES, per_line, round_up

_Border = tuple[int, ...]  # top, left, bottom, right
_NO_BORDER = 0, 0, 0, 0
_PAGE_BYTES = 4096
_STAGGER_LINES = 13
_CROWDING_BYTES = 512  # at a multiple of this pitch, the pixels under a window compete for a few sets of the cache
_MOST_SLACK = 16  # a block that is this many times too large is kept for a larger tensor


def _spans_image(ref: Ref) -> bool:
    """Whether a (batch, height, width, channels) Ref has all of its tensor's pixels, so their borders agree."""
    course = ref.course
    if course is None or not all(map(are_known_equal, ref.shape[1:3], ref.tensor.shape[1:3])):
        return False
    return all(ref.shape[axis] == 1 or course.moves[axis] == (axis, 1) for axis in (1, 2))


class Site(NamedTuple):
    """A first element within the tensor that owns its memory, and the real strides from there. Both count elements."""

    root: Tensor
    offset: int
    strides: Shape


@dataclass(eq=False)
class _Block:
    bytes: Size
    geometry: Hashable  # of its latest tenant
    start: Size = 0
    cleared: set[Hashable] = field(default_factory=set)  # the borders that hold `fill`
    fill: int = 0


class MemoryPlan:
    """`ops` are those left to run. All tensors but the constants and the `borrowed` fit in an arena of `bytes`.

    The arena may hold anything when a run starts. The convolutions in `clearing` begin by writing their borders.
    """

    def __init__(self, ops: Sequence[Op], borrows: bool = True) -> None:
        self._dense = _dense_tensors(ops)
        self._borders: dict[Tensor, _Border] = defaultdict(lambda: _NO_BORDER)
        self._spaced: set[Tensor] = set()
        self._homes: dict[Tensor, Ref] = {}
        self._blocks: dict[Tensor, _Block] = {}
        bordered = [step for op in ops for step in self._with_border(op)]
        self.ops = [op for op in bordered if not self._embed(op)]
        self.borrowed = self._find_borrowed() if borrows else set()
        self.clearing: set[Op] = set()
        self._assign_blocks()
        self.bytes: Size = 0
        for number, block in enumerate(dict.fromkeys(self._blocks.values())):
            # Starts are staggered within a page, or loads would wait for stores that only seem to overlap them.
            block.start = round_up(self.bytes, _PAGE_BYTES) + number * _STAGGER_LINES * LINE_BYTES % _PAGE_BYTES
            self.bytes = block.start + block.bytes

    def locate(self, ref: Ref) -> Site:
        site = self._site(ref.tensor)
        return Site(site.root, *_within(site, ref))

    def byte_offset(self, ref: Ref) -> Size:
        """From the start of the arena, of a constant's data, or of a borrowed array."""
        root, offset, _ = self.locate(ref)
        return offset * root.element.bytes + (self._blocks[root].start if root in self._blocks else 0)

    def pitches(self, tensor: Tensor) -> Shape:
        """Those of the memory that the tensor lies in."""
        return self._site(self._site(tensor).root).strides

    def _with_border(self, op: Op) -> list[Op]:
        if not isinstance(op, Convolution) or not op.members[0].shape.is_padded:
            return [op]
        steps: list[Op] = [op]
        source = op.sources[0]
        if source.tensor in self._dense or not _spans_image(source):
            copy = Map(
                name=op.name,
                op_type="Pad",
                target=Ref.new(source.shape, element=source.tensor.element),
                sources=(source,),
            )
            source, steps = copy.target, [copy, replace(op, sources=(copy.target, *op.sources[1:]))]
        self._widen(source.tensor, op.members[0].shape.pads)
        if (
            is_depthwise(op.members[0].shape)
            and source.tensor.shape[3] * source.tensor.element.bytes % _CROWDING_BYTES == 0
        ):
            self._spaced.add(source.tensor)
        return steps

    def _widen(self, tensor: Tensor, border: _Border) -> None:
        self._borders[tensor] = tuple(map(maximum, self._borders[tensor], border))

    def _embed(self, op: Op) -> bool:
        """Make a copy needless by placing its source where its target is."""
        if not isinstance(op, Map) or op.expr != X or op.target.tensor.element != op.sources[0].tensor.element:
            return False
        tensor, parent = op.sources[0].tensor, op.target.tensor
        axes = tensor.whole.axes_in(op.sources[0])
        if axes is None or tensor in self._dense or tensor in self._homes:
            return False
        window = op.target.rearranged(axes)
        course = window.course
        if course is None or (window.shape[3] != 1 and course.moves[3] != (3, 1)):
            return False
        if self._borders[tensor] != _NO_BORDER:
            if parent in self._dense or not _spans_image(window):
                return False
            self._widen(parent, self._borders[tensor])
        self._homes[tensor] = window
        return True

    def _site(self, tensor: Tensor) -> Site:
        chain = [tensor]
        while chain[-1] in self._homes:
            chain.append(self._homes[chain[-1]].tensor)
        root = chain.pop()
        (_, height, width, channels), (top, left, bottom, right) = root.shape, self._borders[root]
        pixel = channels + per_line(root.element) if root in self._spaced else channels
        row = (left + width + right) * pixel
        site = Site(root, top * row + left * pixel, ((top + height + bottom) * row, row, pixel, 1))
        for inner in reversed(chain):
            site = Site(root, *_within(site, self._homes[inner]))
        return site

    def _find_borrowed(self) -> set[Tensor]:
        """Tensors that are laid out just like the one NumPy array that they would be copied from or to."""
        exchanges: dict[Tensor, list[Ref]] = defaultdict(list)
        for op in self.ops:
            for ref in (*op.targets, *op.sources) if isinstance(op, CopyIn | CopyOut) else ():
                exchanges[self._site(ref.tensor).root].append(ref)
        layers = (op for op in self.ops if isinstance(op, Convolution))
        overread = {self._site(op.sources[0].tensor).root for op in layers if not op.sources[0].is_float32}
        return {
            root
            for root, [ref, *others] in exchanges.items()
            if not others and ref.tensor is root and root.data is None and self._borders[root] == _NO_BORDER
            if ref.size == root.size and ref.is_contiguous and root not in overread
        }

    def _assign_blocks(self) -> None:
        refs = {ref.tensor for op in self.ops for ref in (*op.sources, *op.targets) if ref.tensor.data is None}
        roots = {tensor: root for tensor in refs if (root := self._site(tensor).root) not in self.borrowed}
        last_use = {
            roots[ref.tensor]: op for op in self.ops for ref in (*op.sources, *op.targets) if ref.tensor in roots
        }
        free: list[_Block] = []
        for op in self.ops:
            if isinstance(op, Convolution) and op.members[0].shape.is_padded:
                self._clear_border(op)
            used = dict.fromkeys(roots[ref.tensor] for ref in (*op.sources, *op.targets) if ref.tensor in roots)
            dying = [root for root in used if last_use[root] is op]
            for target in op.targets:
                if target.tensor not in roots or roots[target.tensor] in self._blocks:
                    continue
                root = roots[target.tensor]
                if donor := self._overwritable(op, target, dying, roots):
                    self._blocks[root] = self._blocks[donor]
                    dying.remove(donor)
                else:
                    self._blocks[root] = self._take(free, root)
            free += [self._blocks[root] for root in dying]

    def _overwritable(self, op: Op, target: Ref, dying: list[Tensor], roots: dict[Tensor, Tensor]) -> Tensor | None:
        """A tensor that `op` reads last, and only at the very place that it then writes."""
        root = roots[target.tensor]
        for source in filter(
            None, [op.residual] if isinstance(op, Convolution) else op.sources if isinstance(op, Map) else []
        ):
            donor = roots.get(source.tensor)
            if (
                donor in dying
                and donor is not None
                and self._geometry(donor) == self._geometry(root)
                and sum(roots.get(other.tensor) is donor for other in op.sources) == 1
                and _within(self._site(source.tensor), source) == _within(self._site(target.tensor), target)
            ):
                return donor
        return None

    def _geometry(self, root: Tensor) -> Hashable:
        return root.shape, root.element, self._borders[root], root in self._spaced

    def _clear_border(self, op: Convolution) -> None:
        site, shape = self.locate(op.sources[0]), op.members[0].shape
        block, border = self._blocks[site.root], (site.offset, site.strides, op.sources[0].shape, shape.pads)
        if block.fill != op.members[0].zero_point:
            block.fill, block.cleared = op.members[0].zero_point, set()
        if border not in block.cleared:
            block.cleared.add(border)
            self.clearing.add(op)

    def _take(self, free: list[_Block], root: Tensor) -> _Block:
        """The block freed last that will do, as the likeliest to be in cache. A cleared border counts for more."""
        size = root.shape[0] * self._site(root).strides[0] * root.element.bytes
        geometry = self._geometry(root)
        usable = [block for block in free if typical(block.bytes) <= _MOST_SLACK * typical(size)]
        if not usable:
            return _Block(size, geometry)

        def merit(block: _Block) -> tuple[bool, int]:
            return bool(block.cleared) and block.geometry == geometry, min(typical(block.bytes), typical(size))

        block = max(reversed(usable), key=merit)
        free.remove(block)
        if block.geometry != geometry:
            block.geometry, block.cleared = geometry, set()
        block.bytes = maximum(block.bytes, size)
        return block


def _within(site: Site, ref: Ref) -> tuple[int, Shape]:
    course = ref.course
    if course is None:  # then the tensor is dense, and its own root
        assert site == Site(ref.tensor, 0, ref.tensor.pitches), "a Ref that crosses axes needs a dense tensor"
        return site.offset + ref.offset, ref.strides
    offset = site.offset + sum(map(operator.mul, course.origin, site.strides))
    return offset, tuple(step * site.strides[axis] for axis, step in course.moves)


def _dense_tensors(ops: Sequence[Op]) -> set[Tensor]:
    dense = set()
    for op in ops:
        for ref in (*op.sources, *op.targets):
            course = ref.course
            # These kernels need adjacent channels. Only the tensor's last axis keeps them so under any pitches.
            needs_adjacent = (
                not isinstance(op, Map | Reduce | Resample | CopyIn | CopyOut)
                and ref.shape[-1] != 1
                and ref.strides[-1] == 1
            )
            if ref.tensor.data is not None or course is None or (needs_adjacent and course.moves[-1] != (3, 1)):
                dense.add(ref.tensor)
    return dense
