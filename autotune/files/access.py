"""Reading files that people edit, and writing files that must never be left half written.

`what` is the file's role as an error message calls it, such as "plan".
"""

import errno
import os
import re
import select
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from autotune.errors import AutotuneError
from autotune.files.kinds import is_of_kind
from autotune.system import limits
from autotune.system.backends import SYSTEM

StrPath = str | os.PathLike[str]

_MAX_LINKS = 40
_DATABASE_LOG = re.compile("(?P<database>.*)-(wal|shm|journal)", re.DOTALL)


def read_bytes(path: StrPath, what: str) -> bytes:
    name = describe(path, what)
    try:
        with open(path, "rb", opener=lambda file, _: SYSTEM.open_to_read(file)) as file:
            mode = os.fstat(file.fileno()).st_mode
            if stat.S_ISREG(mode):
                data = file.read(limits.MAX_FILE_BYTES + 1) or b""
            elif stat.S_ISFIFO(mode) and names_descriptor(path):
                data = _drained(file.fileno(), name)
            else:
                raise AutotuneError(f"{name} is a device or a pipe: give the path of a file")
    except FileNotFoundError:
        raise AutotuneError(f"{name} does not exist: check the path") from None
    except IsADirectoryError:
        raise AutotuneError(f"{name} is a folder: give the path of a file") from None
    except OSError as error:
        raise AutotuneError(f"{name} cannot be read ({error.strerror}): check the path and its permissions") from None
    most = limits.MAX_FILE_BYTES
    if len(data) > most:
        raise AutotuneError(f"{name} is larger than the limit of {most >> 20} MB: check that it is the right file")
    return data


def _drained(pipe: int, name: str) -> bytes:
    """Read a pipe to its end, within the limits of size and time: /dev/stdin, or a shell's <(...)."""
    data = bytearray()
    deadline = time.monotonic() + limits.MAX_PIPE_SECONDS
    watch = select.poll()
    watch.register(pipe, select.POLLIN)
    while len(data) <= limits.MAX_FILE_BYTES:
        if (left := deadline - time.monotonic()) <= 0 or not watch.poll(1000 * left):
            raise AutotuneError(f"{name} is a pipe that did not end in {limits.MAX_PIPE_SECONDS} s: save it to a file")
        if not (more := os.read(pipe, 2**16)):
            break
        data += more
    return bytes(data)


def check_writable(path: StrPath, what: str) -> None:
    """Raise now what `write_atomically` would raise later, and leave everything as it is."""
    with _writing(path, what):
        if (descriptor := _named_descriptor(path)) is not None:
            os.write(descriptor, b"")
        elif _is_replaceable(_existing(path, what)):
            with _temporary_beside(Path(os.path.realpath(path))):
                pass


def write_atomically(path: StrPath, data: bytes, what: str) -> None:
    """Write a file so that, whatever stops the process, it holds either all of its old content or all of `data`.

    It replaces only an empty file, or one of the kind that `what` names.
    """
    with _writing(path, what):
        if (descriptor := _named_descriptor(path)) is not None:
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(data)
        elif _is_replaceable(old := _existing(path, what)):
            _replace(Path(os.path.realpath(path)), data, old)
        else:
            Path(path).write_bytes(data)


def describe(path: StrPath, what: str) -> str:
    """How a message about this file starts. Raises if `path` cannot name a file at all."""
    if not isinstance(path, str | os.PathLike):
        raise AutotuneError(f"{what} must be given as a path, not as {type(path).__name__}")
    text = os.fspath(path)
    if not text or "\0" in text:
        raise AutotuneError(f"{what} {text!r} is not a file name: give the path of a file")
    return f"{what} {text!r}"


@contextmanager
def _writing(path: StrPath, what: str) -> Iterator[None]:
    name = describe(path, what)
    try:
        yield
    except IsADirectoryError:
        raise AutotuneError(f"{name} names a folder: give the path of a file") from None
    except FileNotFoundError:
        raise AutotuneError(f"{name} cannot be written: its folder does not exist, so create it first") from None
    except OSError as error:
        way_out = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "choose another path"
        raise AutotuneError(f"{name} cannot be written ({error.strerror}): {way_out}") from None


def names_descriptor(path: StrPath) -> bool:
    return _named_descriptor(path) is not None


def _named_descriptor(path: StrPath) -> int | None:
    """The descriptor behind a path like /dev/stdout. If it leads to a file, replacing that would cut off the rest."""
    link = Path(path)
    descriptors = os.path.realpath("/dev/fd")
    for _ in range(_MAX_LINKS):
        if re.fullmatch("[0-9]{1,9}", link.name) and os.path.realpath(link.parent) == descriptors:
            return int(link.name)
        if not link.is_symlink():
            break
        link = link.parent / link.readlink()
    return None


def _existing(path: StrPath, what: str) -> os.stat_result | None:
    """The status of what is about to be overwritten, if there is anything. Raises if it must not be."""
    if os.path.isdir(path) or os.path.basename(path) in ("", ".", ".."):
        raise IsADirectoryError
    # These may be empty or missing at this moment, and SQLite would then overwrite or delete what is there.
    if (log := _DATABASE_LOG.fullmatch(os.path.realpath(path))) and os.path.isfile(log["database"]):
        raise AutotuneError(f"the {what} would overwrite the log of database {log['database']!r}: give another path")
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    # A rename needs only the folder's permission, so it would go through a file that its owner protected.
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")
    if stat.S_ISREG(status.st_mode) and status.st_size:
        with open(path, "rb") as file:
            if not is_of_kind(file, what):
                raise AutotuneError(
                    f"the {what} would overwrite {os.fspath(path)!r}, which is no {what} of conv-autotune's: "
                    "give another path, or delete that file"
                )
    return status


def _is_replaceable(old: os.stat_result | None) -> bool:
    return old is None or stat.S_ISREG(old.st_mode)


@contextmanager
def _temporary_beside(target: Path, data: bytes = b"", old: os.stat_result | None = None) -> Iterator[Path]:
    """A temporary file that holds `data`, in the folder of `target`.

    Where the system can, it has no name until it is on the disk, so a kill leaves nothing behind.
    """
    # Not `tempfile`, whose files are private whatever the umask says.
    temporary = target.with_name(f".autotune-{os.urandom(8).hex()}.tmp")
    try:
        try:
            with open(os.open(target.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb") as file:
                _fill(file, data, old)
                # Python follows the link in /proc only if it is given a descriptor, which an absolute path ignores.
                os.link(f"/proc/self/fd/{file.fileno()}", temporary, src_dir_fd=file.fileno())
        except (OSError, AttributeError):
            with temporary.open("xb") as file:
                _fill(file, data, old)
        yield temporary
    finally:
        with suppress(OSError):
            temporary.unlink()


def _fill(file: BinaryIO, data: bytes, old: os.stat_result | None) -> None:
    if old:
        # Only root may give a file away, and some systems have neither owners nor modes.
        with suppress(OSError, AttributeError):
            os.fchown(file.fileno(), old.st_uid, old.st_gid)
        with suppress(OSError, AttributeError):
            os.fchmod(file.fileno(), old.st_mode & 0o777)
    if data:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _replace(target: Path, data: bytes, old: os.stat_result | None) -> None:
    with _temporary_beside(target, data, old) as temporary:
        try:
            temporary.replace(target)
        except OSError as error:
            # A file mounted into a container, or another user's in a sticky folder, can be written but not replaced.
            if error.errno not in (errno.EBUSY, errno.EPERM):
                raise
            target.write_bytes(data)
