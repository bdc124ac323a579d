"""Compiled kernels on disk, one file each, named by a hash of everything that went into them."""

from __future__ import annotations

import hashlib
import os
import uuid
import warnings
from pathlib import Path

from tilewright.errors import PerformanceWarning

_DIGEST_BYTES = 32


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
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(path: Path, content: bytes) -> None:
    """Publishes the entry by a rename, so that no other process sees half of it."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(content).digest() + content)
        partial.replace(path)
    except OSError as error:
        warnings.warn(
            f"Kernels cannot be cached in {path.parent} ({error.strerror}), so every process compiles them "
            "anew. Set TILEWRIGHT_CACHE_DIR to a folder that can be written.",
            PerformanceWarning,
            stacklevel=1,
        )
