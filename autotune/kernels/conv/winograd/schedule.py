"""Winograd's two schedules.

`blocked` suits large maps: an item transforms a block of tiles, multiplies and writes back within L2.
`shared` suits small ones: a first step transforms all tiles, then threads split the output channels, so
each weight is read once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.core.dtypes import FLOAT32
from autotune.kernels.algorithm import Packing, Schedule, Work
from autotune.kernels.conv.winograd.kernel import Scatter, ScatterKernel, WinogradKernel
from autotune.kernels.conv.winograd.method import Method
from autotune.kernels.gemm.blocking import Grid, Product, Tiling
from autotune.kernels.gemm.microkernel import Tile
from autotune.kernels.gemm.runs import Runs
from autotune.kernels.layer import Layer
from autotune.kernels.layout import Split, Step, round_up, staggered
from autotune.kernels.offsets import ItemTable

_CROWDING_BYTES = 1024  # at a multiple of this pitch, a tile's rows compete for a few sets of the cache
_DEEP = 128  # from this depth on, it pays to prefetch the next plane's inputs


@dataclass(frozen=True)
class WinogradSchedule(Schedule):
    method: Method
    tiling: Tiling
    grid: Grid
    panels: int
    bands: Split | None  # of the tiles, when a step of its own transforms them

    @property
    def packings(self) -> tuple[Packing]:
        return (self.method.packing(self.tiling),)

    @property
    def _block(self) -> int:
        return self.tiling.most_rows(self.grid)

    @property
    def _tile_pitch(self) -> int:
        depth, element = self.method.depth, self.method.plane_type
        lanes = self.tiling.lanes * FLOAT32.bytes // element.bytes
        # Up to four phases share a row. Unless each is whole vectors, the last may run a vector over.
        count = depth if depth % (4 * lanes) == 0 else round_up(depth, lanes) + lanes
        return staggered(count, element) if count * element.bytes % _CROWDING_BYTES == 0 else count

    @property
    def _input_pitch(self) -> int:
        tiles = self.tiling.rows.total if self.bands else self._block
        return staggered(tiles * self._tile_pitch, self.method.plane_type)

    @property
    def _input_bytes(self) -> int:
        return self.method.planes * self._input_pitch * self.method.plane_type.bytes

    @property
    def _product_bytes(self) -> int:
        return self.method.planes * self._product_pitch * self.tiling.dot.sums.bytes

    @property
    def _product_pitch(self) -> int:
        return staggered(self._block * self.panels * self.tiling.width)

    @property
    def plane_bytes(self) -> int:
        return self._input_bytes + self._product_bytes

    @property
    def takes_pool(self) -> bool:
        return self.method.takes_pool

    def steps(self, layers: Sequence[Layer]) -> list[Step]:
        [layer], method, tiling = layers, self.method, self.tiling
        table, offsets = ItemTable.of(method.offsets(layer), self._block)
        width = self.panels * tiling.width
        counts = dict.fromkeys((min(width, method.channels), (method.channels - 1) % width + 1))
        gathers = tuple(method.gather(layer, count, self._product_pitch) for count in counts)
        # Products fill whole vectors, as the transform back reads them.
        padded = replace(tiling, channels=round_up(tiling.channels, tiling.lanes))
        tile = Tile(tiling.rows.most, tiling.width, tiling.width, Runs(method.depth), self._tile_pitch, width)
        if method.depth >= _DEEP:
            tile = replace(tile, next_source=self._input_pitch)
        product = Product.of(padded, tile, self.grid.sharers, self.packings[0].count)
        storage, scales_start = layer.storage(tiling.dot.weights), tiling.panels * method.planes * product.block_size
        pitches = self._tile_pitch, self._input_pitch
        scatter = Scatter(*method.scatter(layer, self._input_pitch), *pitches, scales_start, storage)
        sizes = method.planes, self._product_pitch, self.panels
        kernel = WinogradKernel(scatter, bool(self.bands), product, self.grid, *sizes, gathers, layer.pooled, table)
        input_bytes, scratch_bytes = self._input_bytes, table.scratch_bytes + self._product_bytes
        if not self.bands:
            return [Step(kernel, self.grid.items, (offsets,), scratch_bytes + input_bytes)]
        band_table, _ = ItemTable.of(table.offsets, self.bands.most)
        transform = ScatterKernel(scatter, self.bands, band_table)
        return [
            Step(transform, self.bands.parts, (offsets,), band_table.scratch_bytes, input_bytes),
            Step(kernel, self.grid.items, (offsets,), scratch_bytes),
        ]

    def work(self) -> Work:
        method, grid = self.method, self.grid
        copies, (scatter, gather) = 1 if self.bands else grid.sets.parts, method.moves(self.tiling.lanes)
        return self.tiling.work(method.depth, method.planes)._replace(
            moves=method.tiles * (scatter * copies + gather),
            weight_passes=grid.blocks.parts,
            source_passes=copies,
            workspace_bytes=self._input_bytes if self.bands else 0,
            block_bytes=method.planes * self._block * self._tile_pitch * method.plane_type.bytes + self._product_bytes,
            tiles_per_panel=grid.blocks.size,
            panels_per_pass=self.panels,
            planes=method.planes,
            items=grid.items,
            largest_item=grid.unevenness,
            steps=2 if self.bands else 1,
            pixels_outer=grid.pixels_outer,
        )
