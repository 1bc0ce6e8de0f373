"""Telling the files that this program writes from all others, by their content."""

import re
import zipfile
from collections.abc import Callable
from typing import BinaryIO

from autotune.system import limits

OUTPUTS_MARK = b"conv-autotune outputs"  # the archive's comment: its arrays alone could be anybody's
FIGURE_MARK = b"conv-autotune study"  # its creator, in the metadata of each format
# How the files of `autotune inspect --dump` start. The first two are comments.
IR_MARK = b"; Written by autotune inspect\n"
ASSEMBLY_MARK = b"/* Written by autotune inspect */\n"
_KERNEL_INDEX_START = b'{\n  "written_by": "autotune inspect",'

_HEAD_BYTES = 4096
_PLAN_START = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*\{")
_REPORT_START = re.compile(
    rb"\s*<!DOCTYPE html>.*<title>[^<]*: tuning report</title>\s*<style>",
    re.DOTALL,
)
_TRACE_START = b'{"traceEvents": [{"ph": "M", "pid": 1, "tid": 0, "name": "process_name", "args": {"name": '


def is_of_kind(file: BinaryIO, what: str) -> bool:
    """Whether some release wrote this file as a `what`, such as "plan". No file is of a kind that is not listed."""
    try:
        return what in _RECOGNISERS and _RECOGNISERS[what](file)
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False


def _is_plan(file: BinaryIO) -> bool:
    """Whether the file looks like a plan. People edit plans, so it may be damaged, or in UTF-16 or UTF-32."""
    text = file.read(limits.MAX_FILE_BYTES).replace(b"\0", b"")
    return bool(_PLAN_START.match(text)) and b'"format_version"' in text and b'"microarchitecture"' in text


def _is_report(file: BinaryIO) -> bool:
    head = file.read(_HEAD_BYTES)
    return bool(_REPORT_START.match(head)) and b"content=\"default-src 'none'; style-src 'unsafe-inline'\"" in head


def _is_figure(file: BinaryIO) -> bool:
    data = file.read(limits.MAX_FILE_BYTES)
    return data.startswith((b"<?xml", b"%PDF", b"\x89PNG")) and FIGURE_MARK in data


def _is_trace(file: BinaryIO) -> bool:
    return file.read(len(_TRACE_START)) == _TRACE_START


def _is_cost_model(file: BinaryIO) -> bool:
    with zipfile.ZipFile(file) as archive:
        if "header.npy" not in archive.namelist():
            return False
        with archive.open("header.npy") as header:
            return b'"format_version"' in header.read(_HEAD_BYTES)


def _is_outputs(file: BinaryIO) -> bool:
    with zipfile.ZipFile(file) as archive:
        return archive.comment == OUTPUTS_MARK


def _is_kernel_listing(file: BinaryIO) -> bool:
    return file.read(_HEAD_BYTES).startswith((IR_MARK, ASSEMBLY_MARK))


def _is_kernel_index(file: BinaryIO) -> bool:
    return file.read(_HEAD_BYTES).startswith(_KERNEL_INDEX_START)


_RECOGNISERS: dict[str, Callable[[BinaryIO], bool]] = {
    "plan": _is_plan,
    "report": _is_report,
    "figure": _is_figure,
    "trace": _is_trace,
    "cost model": _is_cost_model,
    "outputs file": _is_outputs,
    "kernel listing": _is_kernel_listing,
    "kernel index": _is_kernel_index,
}
