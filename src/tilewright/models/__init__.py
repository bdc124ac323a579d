"""Hugging Face's transformers. The names here import torch and transformers, so each is loaded on first use."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from tilewright.errors import MissingPackageError

if TYPE_CHECKING:
    from tilewright.models.acceleration.choosing import accelerate as accelerate
    from tilewright.models.decoder.decoder import Decoder as Decoder

_HOMES = {"accelerate": "acceleration.choosing", "Decoder": "decoder.decoder"}
__all__ = ["Decoder", "accelerate"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise MissingPackageError(
            f"models.{name} needs torch and transformers.", "Run: pip install 'tilewright[transformers]'"
        )
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
