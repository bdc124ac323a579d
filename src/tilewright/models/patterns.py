"""What a transformers mask hides, read from the functions that it is made of, so that it need not be built."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tilewright.kernels.attention.block_masks import BlockMask, block_mask
from tilewright.kernels.attention.score_functions import same_document

_theirs = importlib.import_module("transformers.masking_utils")
# Each of these makers gives a closure, which is known by its code.
_ALL_OF, _WINDOW, _BOTH_WAYS, _PACKED = (
    getattr(_theirs, maker)(example).__code__
    for maker, example in (
        ("and_masks", bool),
        ("sliding_window_overlay", 1),
        ("sliding_window_bidirectional_overlay", 1),
        ("packed_sequence_mask_function", None),
    )
)


@dataclass(frozen=True)
class Pattern:
    left: int | None = None
    right: int | None = None
    align: str = "top_left"
    documents: Any = None  # [batch, tokens]: a query sees the keys of its own
    is_token: Any = None  # [batch, 1, 1, keys]: false at padding
    _blocks: dict[Any, BlockMask] = field(default_factory=dict, init=False)  # by device, for all layers

    def seen(self, queries: int, keys: int, device: Any) -> torch.Tensor:
        shift = keys - queries if self.align == "bottom_right" else 0
        seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
        seen = seen if self.right is None else seen.tril(shift + self.right)
        seen = seen if self.left is None else seen.triu(shift - self.left)
        if self.documents is not None:
            documents = self.documents.to(device)[:, None]
            seen = seen & (documents[..., :queries, None] == documents[..., None, :keys])
        return seen if self.is_token is None else seen & self.is_token.to(device)

    def band(self) -> dict[str, Any]:
        has_limit = self.left is not None or self.right is not None
        return {"window": (self.left, self.right), "align": self.align} if has_limit else {}

    def hiding(self, query: Any, key: Any) -> dict[str, Any]:
        """The other arguments of `attention`."""
        hiding: dict[str, Any] = {}
        if self.is_token is not None:
            hiding["attn_mask"] = self.is_token.to(query.device)
        if self.documents is not None:
            hiding |= {"mask_function": same_document, "score_inputs": (self.documents.to(query.device),)}
        if hiding and not torch.compiler.is_compiling():
            if query.device not in self._blocks:
                self._blocks[query.device] = block_mask(query, key, **hiding)
            hiding["block_mask"] = self._blocks[query.device]
        return hiding


def pattern_of(function: Callable[..., Any], so_far: Pattern) -> Pattern | None:
    """With what that function hides, too. None if it is not known."""
    if function is _theirs.bidirectional_mask_function:
        return so_far
    if function is _theirs.causal_mask_function:
        return replace(so_far, right=0)
    if (code := getattr(function, "__code__", None)) not in (_ALL_OF, _WINDOW, _BOTH_WAYS, _PACKED):
        return None
    (captured,) = inspect.getclosurevars(function).nonlocals.values()
    if code is _ALL_OF:
        found: Pattern | None = so_far
        for part in captured:
            found = found and pattern_of(part, found)
        return found
    if code is _PACKED:
        return replace(so_far, documents=captured.int()) if so_far.documents is None else None
    if type(captured) is not int or captured < 1 or so_far.left is not None:
        return None
    if code is _WINDOW:
        return replace(so_far, left=captured - 1)  # theirs counts the query's own token
    return replace(so_far, left=captured, right=captured if so_far.right is None else so_far.right)
