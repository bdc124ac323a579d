"""Checks on attention's arguments, and the sizes that follow from them. The sizes may be torch's symbols."""

import sys
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.kernels.attention.configs import LARGEST_HEAD
from tilewright.kernels.attention.plans import MOST_TOKENS
from tilewright.runtime.planning.arguments import (
    NARROW_RESULTS,
    as_float,
    broadcasts_to,
    check_choice,
    check_tensors,
    is_symbol,
    listed,
    surely,
)
from tilewright.runtime.planning.plans import View
from tilewright.runtime.planning.user_functions import check_function

REALS = (int, float, np.integer, np.floating)
MOST_PACKED_SEQUENCES = 2**20  # each starts a new tile of the backward pass's scratch memory
MOST_HEADS = 2**26  # over the whole batch; each is several tasks, which are counted in 32 bits
_LARGEST_SCALE = 1e38  # it is a float32, also when multiplied by log2(e)


class Settings(NamedTuple):
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False
    align: Any = "top_left"
    window: Any = None
    return_lse: Any = False
    deterministic: Any = False
    score_function: Any = None


class Sizes(NamedTuple):
    """After broadcasting. `batch` has the axes before the heads, and `rank` counts the axes of the caller's tensors."""

    batch: tuple[int, ...]
    heads: int
    key_heads: int
    queries: int
    keys: int
    rank: int
    is_packed: bool

    def shape(self, name: str, size: int) -> tuple[int, ...]:
        """Of "q", "k" or "v" in the caller's order of axes, with that head size."""
        heads, tokens = (self.heads, self.queries) if name == "q" else (self.key_heads, self.keys)
        return (tokens, heads, size) if self.is_packed else (*self.batch, heads, tokens, size)[-self.rank :]

    @property
    def scores(self) -> tuple[int, ...]:
        return *self.batch, self.heads, self.queries, self.keys


def score_inputs_of(given: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in given.items() if name.startswith("score_inputs")}


def checked_sizes(given: dict[str, Any], settings: Settings) -> Sizes:
    _check_settings(settings, score_inputs_of(given))
    q, k, v = (given[name] for name in "qkv")
    optional = ("attn_mask", "key_lengths", "query_offsets", "key_offsets")
    check_tensors(q=q, k=k, v=v, **{name: given[name] for name in optional if given[name] is not None})
    if not (q.dtype is k.dtype is v.dtype and q.dtype in (dtypes.float16, dtypes.bfloat16)):
        raise InvalidTypeError(
            f"attention takes `q`, `k` and `v` all in float16 or all in bfloat16, not {q.dtype}, {k.dtype} and "
            f"{v.dtype}.",
            "Convert them, or use torch.autocast.",
        )
    is_packed = bool(given["query_offsets"] or given["key_offsets"])
    if is_packed:
        _check_packed(given)
    sizes = _sizes(q.shape, k.shape, v.shape, settings.enable_gqa, is_packed)
    _check_limits(given, sizes)
    if mask := given["attn_mask"]:
        _check_mask(mask, sizes.scores[-sizes.rank :])
    if lengths := given["key_lengths"]:
        _check_integers("key_lengths", lengths)
        if surely(lengths.shape[0] != prod(sizes.batch)):
            raise InvalidValueError(
                f"`key_lengths` has {lengths.shape[0]} elements, and the batch has {prod(sizes.batch)} sequences."
            )
    return sizes


def _check_settings(settings: Settings, inputs: dict[str, Any]) -> None:
    for name in ("is_causal", "enable_gqa", "return_lse", "deterministic"):
        if not isinstance(getattr(settings, name), bool | np.bool_):
            raise InvalidTypeError(f"{name} is True or False, not {getattr(settings, name)!r}.")
    if (
        not (isinstance(settings.dropout_p, REALS) or is_symbol(settings.dropout_p)) or type(settings.dropout_p) is bool
    ):  # an is_causal out of place
        raise InvalidTypeError(f"dropout_p must be a real number, not {settings.dropout_p.__class__.__name__}.")
    if not 0 <= settings.dropout_p <= 1:
        raise InvalidValueError(f"dropout_p is from 0 to 1, not {settings.dropout_p}.")
    scale = 1.0 if settings.scale is None else as_float("scale", settings.scale)
    if not -_LARGEST_SCALE <= scale <= _LARGEST_SCALE:
        raise InvalidValueError(f"scale must be finite, and at most {_LARGEST_SCALE:.0e} in size; it is {scale}.")
    check_choice("align", settings.align, ("top_left", "bottom_right"))
    if settings.window is not None:
        _check_window(settings.window)
    if settings.score_function is not None:
        takes = f"the scores, four indices and {len(inputs)} score_inputs"
        check_function("score_function", settings.score_function, 5 + len(inputs), takes)
    elif inputs:
        raise InvalidValueError("There are score_inputs, but no score_function to take them.")
    for name, each in inputs.items():
        if each is None:
            raise InvalidTypeError(f"`{name}` must be a tensor or a number, not None.")


def _check_window(window: Any) -> None:
    symbol: Any = getattr(sys.modules.get("torch"), "SymInt", int)
    is_pair = isinstance(window, tuple) and len(window) == 2
    sides = [side for side in window if side is not None] if is_pair else []
    if not is_pair or any(type(side) is bool or not isinstance(side, int | np.integer | symbol) for side in sides):
        raise InvalidTypeError(f"window is (left, right), each an int or None, not {window!r}.")
    if any(side < 0 for side in sides):
        raise InvalidValueError(f"window cannot have a negative size, and is {window}.", "None stands for no limit.")


def _check_integers(name: str, tensor: View) -> None:
    if tensor.dtype not in (dtypes.int32, dtypes.int64):
        raise InvalidTypeError(f"`{name}` is int32 or int64, not {tensor.dtype}.")
    if len(tensor.shape) != 1:
        raise InvalidValueError(f"`{name}` has one axis, not shape {tensor.shape}.")


def _check_packed(given: dict[str, Any]) -> None:
    if not (given["query_offsets"] and given["key_offsets"]):
        raise InvalidValueError("A packed batch needs both `query_offsets` and `key_offsets`.", "They may be the same.")
    for name in ("attn_mask", "key_lengths"):
        if given[name]:
            raise UnsupportedError(f"A packed batch, with `query_offsets`, cannot have `{name}`.")
    for name in ("query_offsets", "key_offsets"):
        _check_integers(name, given[name])
    count, key_count = given["query_offsets"].shape[0], given["key_offsets"].shape[0]
    if surely(count != key_count) or surely(count < 1) or surely(count > MOST_PACKED_SEQUENCES + 1):
        raise InvalidValueError(
            f"`query_offsets` has {count:,} elements and `key_offsets` has {key_count:,}.",
            f"Each has one more than there are sequences, of which there may be {MOST_PACKED_SEQUENCES:,}.",
        )
    for name in "qkv":
        if len(given[name].shape) != 3:
            raise InvalidValueError(f"In a packed batch `{name}` is [tokens, heads, size], not {given[name].shape}.")


def _broadcast(*sizes: int) -> int | None:
    others = [size for size in sizes if not surely(size == 1)]
    whole = next((size for size in others if surely(size != 1)), others[0] if others else 1)
    return whole if all(broadcasts_to([size], [whole]) for size in others) else None


class _Shapes(NamedTuple):
    """They become text only for an error: that fixes a symbol's value."""

    q: tuple[int, ...]
    k: tuple[int, ...]
    v: tuple[int, ...]

    def __str__(self) -> str:
        return f"`q` has shape {self.q}, `k` {self.k} and `v` {self.v}"


def _sizes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], enable_gqa: bool, is_packed: bool) -> Sizes:
    shapes, rank = _Shapes(q, k, v), max(map(len, (q, k, v)))
    if min(map(len, (q, k, v))) < 2:
        raise InvalidValueError(f"attention needs at least the axes [length, size]; {shapes}.")
    q, k, v = ((x[1], x[0], x[2]) if is_packed else (1, *x)[-max(len(x), 3) :] for x in (q, k, v))
    if q[-1] != k[-1]:
        raise InvalidValueError(f"`q` and `k` must have the same head size; {shapes}.")
    if surely(k[-2] != v[-2]):
        raise InvalidValueError(f"`k` and `v` must have the same length; {shapes}.")
    axes = [_broadcast(*sizes) for sizes in zip_longest(q[-4::-1], k[-4::-1], v[-4::-1], fillvalue=1)]
    batch = tuple(size for size in axes[::-1] if size is not None)
    if len(batch) != len(axes):
        raise InvalidValueError(f"The batch axes do not broadcast; {shapes}.")
    key_heads = _broadcast(k[-3], v[-3])
    if key_heads is None:
        raise InvalidValueError(f"`k` and `v` must have the same number of heads, or one; {shapes}.")
    heads = _broadcast(q[-3], key_heads)
    if heads is None and not enable_gqa:
        raise InvalidValueError(f"The heads do not broadcast; {shapes}.", "Grouped heads need enable_gqa=True.")
    if heads is None and (key_heads == 0 or q[-3] % key_heads != 0):
        raise InvalidValueError(f"With enable_gqa, the heads of `k` must divide those of `q`; {shapes}.")
    return Sizes(batch, q[-3] if heads is None else heads, key_heads, q[-2], k[-2], rank, is_packed)


def _check_limits(given: dict[str, Any], sizes: Sizes) -> None:
    for name in "qv":
        if not 1 <= given[name].shape[-1] <= LARGEST_HEAD:
            raise InvalidValueError(f"The head size of `{name}` is {given[name].shape[-1]}, not 1 to {LARGEST_HEAD}.")
    for name, tokens in (("q", sizes.queries), ("k", sizes.keys)):
        if surely(tokens > MOST_TOKENS):
            raise InvalidValueError(f"`{name}` has {tokens:,} tokens; attention takes {MOST_TOKENS:,} at most.")
    sequences = given["query_offsets"].shape[0] - 1 if sizes.is_packed else prod(sizes.batch)
    if surely(sequences * sizes.heads > MOST_HEADS):
        raise InvalidValueError(
            f"`q` has {sequences:,} sequences of {sizes.heads:,} heads; attention takes {MOST_HEADS:,} heads in all."
        )


def _check_mask(mask: View, scores: tuple[int, ...]) -> None:
    if mask.dtype not in (dtypes.bool_, *NARROW_RESULTS):
        raise InvalidTypeError(f"`attn_mask` is {listed((dtypes.bool_, *NARROW_RESULTS))}, not {mask.dtype}.")
    if not broadcasts_to(mask.shape, scores):
        raise InvalidValueError(
            f"`attn_mask` has shape {mask.shape}, which does not broadcast to the scores', {scores}."
        )
