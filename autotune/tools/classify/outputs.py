"""A model's raw outputs, gathered on disk and saved as one `.npz`."""

import mmap
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any, cast

import numpy as np

from autotune.core.arrays import Array
from autotune.datasets.batches import Batch
from autotune.errors import AutotuneError
from autotune.files.access import write_atomically
from autotune.files.kinds import OUTPUTS_MARK

WHAT = "outputs file"


class _Spool:
    """One output's bytes, sample after sample."""

    def __init__(self, file: IO[bytes], dtype: np.dtype[Any]) -> None:
        self._file = file
        self._dtype = dtype
        self._shapes: list[tuple[int, ...]] = []

    def add(self, values: Array) -> None:
        self._file.write(values.tobytes())
        self._shapes.append(values.shape)

    def save(self, archive: zipfile.ZipFile, name: str) -> None:
        self._file.seek(0)
        first = self._shapes[0]
        if first[:1] in ((), (1,)) and all(shape == first for shape in self._shapes):
            with _member(archive, name, (len(self._shapes), *first[1:]), self._dtype) as member:
                shutil.copyfileobj(self._file, member)
            return
        for index, shape in enumerate(self._shapes):
            with _member(archive, f"{name}/{index}", shape, self._dtype) as member:
                member.write(self._file.read(int(np.prod(shape)) * self._dtype.itemsize))


class Outputs(ExitStack):
    """Collects each batch's outputs in temporary files, which go when it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._spools: dict[str, _Spool] = {}
        self._names: list[str] = []

    def add(self, batch: Batch, outputs: Mapping[str, Any]) -> None:
        self._names += [sample.name for sample in batch.samples]
        with _scratch_space():
            for name, output in outputs.items():
                pieces = _by_sample(name, output, batch)
                if name not in self._spools:
                    self._spools[name] = _Spool(self._temporary(), output.dtype)
                for piece in pieces:
                    self._spools[name].add(piece)

    def save(self, path: str) -> None:
        names = np.array(self._names)
        key = "samples"
        while key in self._spools:
            key += "_"
        with _scratch_space():
            file = self._temporary()
            with zipfile.ZipFile(file, "w") as archive:
                archive.comment = OUTPUTS_MARK
                with _member(archive, key, names.shape, names.dtype) as member:
                    member.write(names.tobytes())
                for name, spool in self._spools.items():
                    spool.save(archive, name)
            file.flush()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            write_atomically(path, cast(bytes, data), WHAT)

    def _temporary(self) -> IO[bytes]:
        return self.enter_context(tempfile.TemporaryFile())


def _by_sample(name: str, output: object, batch: Batch) -> Sequence[Array]:
    if not isinstance(output, np.ndarray) or output.dtype.hasobject:
        raise AutotuneError(f"output {name!r} is not a tensor of numbers, so it cannot be saved: use autotune.Session")
    if len(batch.values) == 1:
        return [output]
    if output.shape[:1] != (len(batch.values),):
        raise AutotuneError(
            f"output {name!r} has shape {output.shape} for a batch of {len(batch.values)}, "
            "so it cannot be shared among the samples: use --batch-size 1"
        )
    return [output[index : index + 1] for index in range(len(batch.samples))]


@contextmanager
def _member(archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[IO[bytes]]:
    # A name such as "../x" comes from the model, and must not lead out of the folder that the archive is unpacked in.
    with archive.open(f"{name.replace('..', '__')}.npy", "w", force_zip64=True) as member:
        header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        yield member


@contextmanager
def _scratch_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AutotuneError(
            f"the outputs cannot be kept in the temporary folder ({error.strerror}): free some space, or set TMPDIR"
        ) from None
