"""One process at a time writes into a run folder. The kernel holds the lock, so it ends with a killed process."""

import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maxent_grpo.errors import UserError, as_user_error

logger = logging.getLogger(__name__)

LOCK_FILE = ".maxent-lock"
_PATIENCE_SECONDS = 1.0  # `is_locked` itself holds the lock for an instant

_held: dict[Path, int] = {}  # the descriptors of this process's locks


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder against other processes. If nothing is written meanwhile, no trace is left."""
    path = folder.resolve() / LOCK_FILE
    if path in _held:
        yield
        return
    created = [parent for parent in path.parents if not parent.exists()]
    with as_user_error(f"output_dir: {folder} cannot be written to: ", OSError):
        _held[path] = _acquire(path, folder)
    try:
        yield
    finally:
        if path in _held:  # not in a forked child
            with suppress(OSError):
                path.unlink()
            os.close(_held.pop(path))
            with suppress(OSError):
                for parent in created:
                    parent.rmdir()


def is_locked(folder: Path) -> bool:
    """Whether a live process is writing into the folder."""
    try:
        with (folder / LOCK_FILE).open("rb") as file:
            return not _try_lock(file.fileno(), shared=True)
    except OSError:
        return False


def _acquire(path: Path, folder: Path) -> int:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        with suppress(FileNotFoundError):  # a holder removes the file, and an empty folder, as it leaves
            path.parent.mkdir(parents=True, exist_ok=True)
            with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
                if _try_lock(file.fileno(), shared=False) and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    with suppress(OSError):  # a full disk
                        file.truncate(file.write(f"process {os.getpid()} on {socket.gethostname()}".encode()))
                    return os.dup(file.fileno())
                holder = file.read(200).decode(errors="replace") or "another process"
            if time.monotonic() > deadline:
                raise UserError(
                    f"output_dir: {folder} is in use by another run ({holder}). Wait for that run, stop it, or choose "
                    "another output_dir."
                )
        if not path.parent.is_dir() and time.monotonic() > deadline:
            raise FileNotFoundError(path.parent)
        time.sleep(0.05)


def _try_lock(descriptor: int, *, shared: bool) -> bool:
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:  # some cluster file systems are mounted without locks
        if not shared:
            logger.warning("output_dir cannot be locked (%s), so nothing keeps a second run out.", error.strerror)
    return True


def _let_go() -> None:
    """A forked child shares its parent's locks, and would hold them on after the parent was killed."""
    while _held:
        os.close(_held.popitem()[1])


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_go)
