"""Reading an ONNX file while leaving its large tensors where they lie.

Protobuf would copy every weight twice before we pack it. So the few messages on the way to an
initializer's bytes are taken apart here, and the rest is handed to protobuf as it is.
"""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from autotune.core.arrays import Array
from autotune.errors import AutotuneError
from autotune.files.byte_sources import FileSource, Source
from autotune.graph.values import Constant
from autotune.operators.attributes import array_of
from autotune.system import limits

_LARGE = 16384  # bytes
_PATH = 7, 5, 9  # the field numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data
# An external-data key that no file can forge, for a tensor that stayed in the model's own bytes.
_PLACE = f"conv-autotune:{os.urandom(8).hex()}"
_MOST_FIELDS = 4 * limits.MAX_NODES  # of one message. Protobuf is quicker with the rest
_NUMBER = re.compile("[0-9]{1,20}")
_NARROW_TYPE = re.compile(r"(?:U?INT|FLOAT)([2-7])(?![0-9])")
_SHARED_STORE_MARK = ".huggingface-shared-blobs"
_FLOAT_BYTES = 4
_EMBEDDED_COPIES = 3  # of a tensor's bytes, on their way into its message

_ZIP = b"PK\x03\x04"
_LISTING_BYTES = 2**20  # at an archive's end, where it lists its members
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # which starts what `torch.save` wrote before archives
_LEGACY_MAGIC_BYTES = 24

# Protobuf's wire format. A field starts with a tag: its number, and below that its wire type.
_WIRE_TYPE_BITS = 3
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_LONGEST_HEAD = 20  # bytes, of a tag and a length


class _Span(NamedTuple):
    """Where a tensor's bytes lie."""

    source: Source
    offset: int
    length: int


def parse(source: Source, name: str) -> onnx.ModelProto:
    """The model, in which each large initializer only says where in `source` its bytes are."""
    _refuse_pytorch_file(source, name)
    try:
        return onnx.ModelProto.FromString(_stripped(source, 0, source.size, 0))
    except (DecodeError, IndexError, UnicodeDecodeError) as error:
        if "depth" in str(error).lower():
            raise AutotuneError(
                f"{name} has more than the limit of {limits.MAX_NESTING} nested subgraphs or types: flatten them"
            ) from None
        start = source.read(0, 24).tobytes()
        if start.startswith(b"version https://git-lfs"):
            raise AutotuneError(f"{name} is a Git LFS pointer, not the model: run `git lfs pull`") from None
        raise AutotuneError(f"{name} is truncated, damaged or not an ONNX file: export or download it again") from None


def _refuse_pytorch_file(source: Source, name: str) -> None:
    """Tell it by its first bytes and by the names in its archive, without unpickling anything."""
    start = source.read(0, _LEGACY_MAGIC_BYTES).tobytes()
    listing = source.read(max(source.size - _LISTING_BYTES, 0), _LISTING_BYTES).tobytes() if start[:4] == _ZIP else b""
    if b"/archive_format" in listing or b"/serialized_exported_program.json" in listing:
        kind, loading = "a program that torch.export saved", "torch.export.load"
    elif b"/constants.pkl" in listing:
        kind, loading = "a TorchScript archive", "torch.jit.load, export it with torch.onnx.export(..., dynamo=False)"
    elif re.search(rb"/(data\.pkl|\.data/serialization_id|byteorder)", listing) or _LEGACY_MAGIC in start:
        kind, loading = (
            "a PyTorch checkpoint",
            "torch.load and load_state_dict, export the module with torch.onnx.export",
        )
    else:
        return
    raise AutotuneError(
        f"{name} is {kind}, not an ONNX file. It holds pickles, which can run code and are never loaded here: "
        f"if you trust it, load it yourself with {loading}, and give the result"
    )


def _stripped(source: Source, start: int, stop: int, depth: int) -> bytes:
    """The message from `start` to `stop`, with the place of each large initializer instead of its bytes."""
    parts: list[bytes] = []
    for number, first, body, end in _fields(source, start, stop):
        if len(parts) == _MOST_FIELDS:
            return b"".join([*parts, source.read(first, stop - first).tobytes()])
        if number != _PATH[depth] or end - body < _LARGE:
            parts.append(source.read(first, end - first).tobytes())
        elif depth < len(_PATH) - 1:
            inner = _stripped(source, body, end, depth + 1)
            parts.append(_varint(number << _WIRE_TYPE_BITS | _LENGTH_DELIMITED) + _varint(len(inner)) + inner)
        else:
            place = onnx.StringStringEntryProto(key=_PLACE, value=f"{body} {end - body}")
            parts.append(onnx.TensorProto(external_data=[place]).SerializeToString())
    return b"".join(parts)


def _fields(source: Source, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it starts, where its body starts, and where it ends."""
    while start < stop:
        head = source.read(start, min(_LONGEST_HEAD, stop - start)).tobytes()
        tag, used = _read_varint(head, 0)
        number, wire_type = divmod(tag, 2**_WIRE_TYPE_BITS)
        if wire_type == _VARINT:
            _, used = _read_varint(head, used)
            length = 0
        elif wire_type == _LENGTH_DELIMITED:
            length, used = _read_varint(head, used)
        elif wire_type in _FIXED_BYTES:
            length = _FIXED_BYTES[wire_type]
        else:
            raise DecodeError
        if number == 0 or start + used + length > stop:
            raise DecodeError
        yield number, start, start + used, start + used + length
        start += used + length


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while data[position] & 0x80:
        value |= (data[position] & 0x7F) << shift
        shift += 7
        position += 1
    return value | data[position] << shift, position + 1


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


class Tensors:
    """Finds each tensor's bytes: in its message, in the model's own bytes, or in a file beside the model."""

    def __init__(self, source: Source | None, path: Path | None) -> None:
        self._source = source
        self._path = path
        self._files: dict[Path, FileSource] = {}

    def constant(self, tensor: onnx.TensorProto) -> Constant:
        """The tensor as a constant. A large float32 one is read only when its values are needed."""
        place = self._place(tensor)
        if place and tensor.data_type == onnx.TensorProto.FLOAT and place.length >= _LARGE:
            source, offset, length = place
            shape = tuple(tensor.dims)
            limits.check_shape(shape, f"tensor {tensor.name!r}")
            if length != _FLOAT_BYTES * math.prod(shape) or min(shape, default=0) < 0:
                raise AutotuneError(f"tensor {tensor.name!r} has {length} bytes, which do not fit its shape {shape}")

            read = source.deferred(offset, length)

            def load() -> Array:
                return np.require(read().view(np.float32), requirements="A").reshape(shape)

            return Constant(shape, np.dtype(np.float32), load, tensor.name)
        self.embed(tensor)
        array = array_of(tensor)
        return Constant(array.shape, array.dtype, lambda: array, tensor.name)

    def embed(self, tensor: onnx.TensorProto) -> None:
        """Copy the tensor's bytes into its message, if they lie elsewhere."""
        if place := self._place(tensor):
            limits.check_memory(_EMBEDDED_COPIES * place.length, f"tensor {tensor.name!r}")
            tensor.raw_data = place.source.read(place.offset, place.length).tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")

    def _place(self, tensor: onnx.TensorProto) -> _Span | None:
        entries = {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}
        if _PLACE in entries and self._source:
            source = self._source
            numbers = entries[_PLACE].split()
        elif tensor.data_location == onnx.TensorProto.EXTERNAL:
            source = self._file(tensor.name, entries.get("location", ""))
            numbers = [entries.get("offset", "0"), entries.get("length") or str(_length(tensor))]
        else:
            return None
        if len(numbers) != 2 or not all(map(_NUMBER.fullmatch, numbers)) or sum(map(int, numbers)) > source.size:
            raise AutotuneError(f"the data of tensor {tensor.name!r} lies outside its file, which may be truncated")
        return _Span(source, int(numbers[0]), int(numbers[1]))

    def _file(self, name: str, location: str) -> FileSource:
        if self._path is None:
            raise AutotuneError(f"tensor {name!r} is stored in the file {location!r}: give the model by its path")
        try:
            path = Path(os.path.realpath(self._path.parent / location))
        except (OSError, ValueError):
            raise AutotuneError(
                f"tensor {name!r} is stored in {location!r}, which is no file's name: export again"
            ) from None
        if not any(map(path.is_relative_to, _data_folders(self._path))):
            raise AutotuneError(f"tensor {name!r} is stored in {location!r}, outside the model's folder: move it there")
        if path not in self._files:
            self._files[path] = FileSource(path, "the model's data file")
        return self._files[path]


def _length(tensor: onnx.TensorProto) -> int:
    """The bytes that a tensor's shape and type come to. Types narrower than a byte are packed."""
    limits.check_shape(tensor.dims, f"tensor {tensor.name!r}")
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise AutotuneError(f"tensor {tensor.name!r} has the unknown type {tensor.data_type}: export the model again")
    narrow = _NARROW_TYPE.match(onnx.TensorProto.DataType.Name(tensor.data_type))
    bits = int(narrow[1]) if narrow else 8 * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return (math.prod(tensor.dims) * bits + 7) // 8


def _data_folders(model: Path) -> list[Path]:
    """Where a model's external data may lie: beside the model, or where a download cache keeps the model's own bytes.

    Hugging Face's cache links each file into its repository's blobs, and perhaps on into a store that all share.
    """
    folders = [model.parent.resolve(), model.resolve().parent]
    if model.is_symlink():
        folders.append((model.parent / model.readlink()).parent.resolve())
        stores = (parent / "blobs" for parent in folders[0].parents)
        folders += [store.resolve() for store in stores if os.path.exists(store / _SHARED_STORE_MARK)]
    return folders
