"""The most that a file may ask for. Each limit is far above what real networks need."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from autotune.core.conv_shape import MAX_TENSOR_VALUES
from autotune.errors import AutotuneError, TooLargeError
from autotune.system.backends import SYSTEM

MAX_RANK = 16
MAX_NODES = 100_000  # with those of subgraphs, and with functions inlined
MAX_NODE_PORTS = 4096  # one node's inputs, or its outputs
MAX_NESTING = 24  # subgraphs and function calls together, or types. Protobuf gives up at about 32 subgraphs
MAX_INLINED_BYTES = 2**30
MAX_OPERATIONS = 200_000  # that the nodes are lowered to
MAX_KERNELS = 20_000  # distinct ones in a program
MAX_TRIPS = 100_000  # of a Loop, Scan or SequenceMap in one run, with those of the loops inside it
MAX_FOLDED_STEPS = 20_000  # trips and their nodes while loading. The loops past this are left to the run
# Work counts the values that NumPy goes through, at about a nanosecond each.
MAX_NODE_WORK = 2**36
MAX_LOADING_WORK = 2**30  # and as much again for each 2**26 values that the model's own constants have
MAX_PLAN_LAYERS = 100_000
MAX_PLAN_SIZES = 1000
MAX_LIST_ENTRIES = 100_000
MAX_LIST_INCLUDES = 1000
MAX_LIST_NESTING = 16
MAX_COMBINATIONS = 100_000  # of one algorithm's knobs
MAX_SPACE_CHARACTERS = 2**16
MAX_FILE_BYTES = 2**26  # of a text file or a cost model, also once it is unpacked or its includes are read
MAX_ARRAY_FILE_BYTES = 2**34
MAX_PIPE_SECONDS = 5

_BYTES_BETWEEN_LOOKS = 2**25
_unseen_bytes = 0  # a race between threads only moves the next look


def check_count(count: int, most: int, subject: str, things: str, way_out: str) -> None:
    if count > most:
        raise AutotuneError(f"{subject} has more than the limit of {most:,} {things}: {way_out}")


def check_shape(shape: Sequence[int], subject: str) -> None:
    """Raise if a tensor is too large. An empty axis counts as 1, since the loops over the other axes still run."""
    check_count(len(shape), MAX_RANK, subject, "axes", "merge some of them")
    if math.prod(max(extent, 1) for extent in shape) > MAX_TENSOR_VALUES:
        raise TooLargeError(f"{subject} of shape {tuple(shape)} has 2**31 values or more: use a smaller batch")


def check_memory(size: int, subject: str) -> None:
    """Raise unless `size` more bytes are free. Linux would grant them, and kill the process once it used them."""
    global _unseen_bytes
    _unseen_bytes += size
    if _unseen_bytes >= _BYTES_BETWEEN_LOOKS:
        _unseen_bytes = 0
        if size > (free := SYSTEM.free_bytes()):
            raise TooLargeError(
                f"{subject} needs {size / 2**20:,.0f} MB of memory, but only {free / 2**20:,.0f} MB are free: "
                "use a smaller batch, image or model, or allow the process more memory"
            )


@contextmanager
def explaining_exhaustion(subject: str) -> Iterator[None]:
    """Turn running out of memory or stack into a clear error, where no limit foresaw it. Also a decorator."""
    try:
        yield
    except AutotuneError:
        raise
    except MemoryError:
        raise out_of_memory(subject) from None
    except RecursionError:
        raise AutotuneError(f"{subject} is nested too deeply for Python's stack: simplify it") from None


def out_of_memory(subject: str) -> TooLargeError:
    return TooLargeError(f"there is not enough memory for {subject}: use a smaller batch, image or model")
