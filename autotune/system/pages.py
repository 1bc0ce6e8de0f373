"""Memory straight from the system."""

import contextlib
import ctypes
import math
import mmap
import os

from autotune.errors import TooLargeError

HUGE_PAGE = 2 << 20


def zeroed_pages(size: int) -> tuple[mmap.mmap, int]:
    """Private memory, and the offset in it of `size` bytes that lie on huge pages if the system has them."""
    huge = size >= HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE")
    try:
        length = (math.ceil(size / HUGE_PAGE) + 1) * HUGE_PAGE if huge else max(size, 1)
        # On Windows, a copy-on-write mapping would be charged twice, and no fork could share a plain one.
        pages = mmap.mmap(-1, length, access=mmap.ACCESS_COPY if hasattr(os, "fork") else mmap.ACCESS_WRITE)
    except (OSError, OverflowError) as error:
        raise TooLargeError(f"cannot get {size / 2**20:,.0f} MB of memory: use a smaller batch or image") from error
    if not huge:
        return pages, 0
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages, -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % HUGE_PAGE
