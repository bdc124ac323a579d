"""Compiled kernels on disk, one file each, named by a hash of everything that went into them."""

import hashlib
import os
import re
import time
import uuid
import warnings
from contextlib import suppress
from pathlib import Path

from tilewright.errors import InvalidValueError, PerformanceWarning

_DIGEST_BYTES = 32
_USUAL_MEGABYTES = 1000
_LONGEST_WRITE_SECONDS = 600
# Nothing else in the folder is ours to delete.
_ENTRY, _PARTIAL = (
    re.compile(r"[0-9a-f]{64}\.(kernel|tuning|launch)"),
    re.compile(r"[0-9a-f]{64}\.[0-9a-f]{32}\.partial"),
)
_room: dict[Path, int] = {}  # what this process may still write before it trims


def directory() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilewright"


def path_for(*ingredients: str) -> Path:
    return directory() / f"{hashlib.sha256(chr(0).join(ingredients).encode()).hexdigest()}.kernel"


def read(path: Path) -> bytes | None:
    """The entry, or None if it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):  # it may be another user's
        os.utime(path)
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(path: Path, content: bytes) -> None:
    """Publishes the entry by a rename, so that no other process sees half of it."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(content).digest() + content)
        partial.replace(path)
        _trim_now_and_then(path.parent, len(content))
    except OSError as error:
        warnings.warn(
            f"Kernels cannot be cached in {path.parent} ({error.strerror}), so every process compiles them "
            "anew. Set TILEWRIGHT_CACHE_DIR to a folder that can be written.",
            PerformanceWarning,
            stacklevel=1,
        )
    finally:
        with suppress(OSError):
            partial.unlink()


def size_limit() -> int:
    given = os.environ.get("TILEWRIGHT_CACHE_MB") or str(_USUAL_MEGABYTES)
    if not given.isdecimal():
        raise InvalidValueError(f"TILEWRIGHT_CACHE_MB is a whole number of megabytes, not {given!r}.")
    return int(given) * 10**6


def _trim_now_and_then(folder: Path, added: int) -> None:
    """A listing takes longer than a write, so one leaves room for many."""
    limit = size_limit()
    _room[folder] = _room.get(folder, 0) - added
    if _room[folder] < 0:
        _trim(folder, limit - limit // 10)
        _room[folder] = limit // 10


def _trim(folder: Path, most_bytes: int) -> None:
    """Deletes the entries that were used longest ago, and what writers that were killed have left."""
    entries = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):  # another process is trimming too
            if _PARTIAL.fullmatch(entry.name) and entry.stat().st_mtime < time.time() - _LONGEST_WRITE_SECONDS:
                os.unlink(entry.path)
            elif _ENTRY.fullmatch(entry.name):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        most_bytes -= size
        if most_bytes < 0:
            Path(path).unlink(missing_ok=True)
