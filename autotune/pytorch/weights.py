"""Telling, on every call and in a microsecond, whether a tensor's values have changed.

A tensor's version counter misses writes through `.data`. So its storage is marked copy-on-write, a mark that PyTorch
takes off before any write. Its digest stands for as long as the mark does. The two functions for that are private to
PyTorch, and a test pins them.
"""

import ctypes
import weakref
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import torch
import xxhash

_digests: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()  # of the storages that were marked


def contents_of(tensor: Any) -> Hashable:
    """Equal for tensors of one shape and strides only if their values are."""
    storage = tensor.untyped_storage()
    digest = _digests.get(storage) if torch._C._is_cow_tensor(tensor) else None
    if digest is None:
        digest = xxhash.xxh3_128_intdigest((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
        # Memory that NumPy, a file or another process shares can change behind PyTorch's back, so it is never marked.
        if storage.resizable() and not storage.is_shared():
            with suppress(RuntimeError):
                torch._lazy_clone(tensor.detach())  # the clone is dropped, so a write has nothing to copy
                _digests[storage] = digest
    return digest, tensor.storage_offset()
