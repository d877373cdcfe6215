"""Writes that either happen whole or not at all, and locks that last as long as their process."""

import hashlib
import json
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from .errors import InterventionError, NewerFormatError


@contextmanager
def atomic_write(target: Path) -> Iterator[BinaryIO]:
    """A file that is synced and renamed over `target` if the block succeeds. One writer at a time."""
    # A fixed name, so that the next write clears what a killed one left.
    partial = target.with_name(f".{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(target.parent)
    except OSError as error:
        raise InterventionError(
            f"Cannot write {target}: {error.strerror or error}; any earlier version of it is intact."
        ) from error


def _sync_folder(folder: Path) -> None:
    """Makes a rename outlast a power cut. Windows and some network disks cannot open or sync a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"probe")
    except OSError as error:
        raise InterventionError(f"Cannot write in {folder}: {error.strerror or error}.") from error


def lock_folder(folder: Path) -> FileLock:
    """Take `folder` for this process, or refuse. The system frees the lock if the process is killed."""
    require_writable(folder)
    lock = FileLock(folder / ".interventions.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InterventionError(f"Another process is working in {folder}: wait for it, or stop it.") from None
    return lock


def json_digest(content: Any) -> str:
    """A hash of the values, whatever their layout in a file."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def require_known_format(source: object, found: int, newest: int) -> None:
    if found > newest:
        raise NewerFormatError(
            f"{source} has format {found}, and this release reads up to {newest}: upgrade lightning-interventions."
        )


def as_stored(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become None."""
    if isinstance(value, dict):
        return {key: as_stored(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_stored(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
