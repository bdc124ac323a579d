"""Checks on attention's arguments, and the sizes that follow from them. The sizes may be torch's symbols."""

import sys
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import DType, as_dtype
from tilewright.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from tilewright.kernels.attention.block_lists import SIDE
from tilewright.kernels.attention.calls import MOST_TOKENS
from tilewright.kernels.attention.configs import LARGEST_HEAD
from tilewright.runtime.planning.arguments import (
    NARROW_RESULTS,
    as_float,
    broadcasts_to,
    check_choice,
    check_tensors,
    differ,
    is_symbol,
    listed,
    surely,
)
from tilewright.runtime.planning.plans import View
from tilewright.runtime.planning.user_functions import check_function

SCALES = ("q_scale", "k_scale", "v_scale")
LISTS = ("block_mask.by_queries", "block_mask.by_keys")
REALS = (int, float, np.integer, np.floating)
MOST_PACKED_SEQUENCES = 2**20  # each starts a new tile of the backward pass's scratch memory
MOST_HEADS = 2**26  # over the whole batch; each is several tasks, which are counted in 32 bits
_LARGEST_SCALE = 1e38  # it is a float32, also when multiplied by log2(e)
_MOST_LINES = 256  # of blocks, along the queries
_TYPES = (*NARROW_RESULTS, dtypes.float8_e4m3fn)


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
    mask_function: Any = None
    out_dtype: Any = None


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
    optional = ("attn_mask", "key_lengths", "query_offsets", "key_offsets", "sinks", *LISTS)
    check_tensors(q=q, k=k, v=v, **{name: given[name] for name in optional if given.get(name) is not None})
    if not (q.dtype is k.dtype is v.dtype and q.dtype in _TYPES):
        raise InvalidTypeError(
            f"attention takes `q`, `k` and `v` of one type ({listed(_TYPES)}), not {q.dtype}, {k.dtype} and {v.dtype}.",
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
        check_integers("key_lengths", lengths)
        if surely(lengths.shape[0] != prod(sizes.batch)):
            raise InvalidValueError(
                f"`key_lengths` has {lengths.shape[0]} elements, and the batch has {prod(sizes.batch)} sequences."
            )
    if sinks := given.get("sinks"):
        check_sinks(sinks, sizes.heads)
    if given.get(LISTS[0]):
        _check_lists(given, settings, sizes)
    _check_scales(given, sizes)
    return sizes


def result_type(q: View, settings: Settings) -> DType:
    if settings.out_dtype is None:
        return dtypes.bfloat16 if q.dtype in dtypes.FP8 else q.dtype
    if q.dtype not in dtypes.FP8:
        raise InvalidValueError(f"out_dtype is for fp8 operands, and these are {q.dtype}.")
    if (dtype := as_dtype(settings.out_dtype)) not in NARROW_RESULTS:
        raise InvalidTypeError(f"out_dtype is {listed(NARROW_RESULTS)}, not {dtype}.")
    return dtype


def block_growth(queries: int) -> int:
    """Blocks grow with the length, so that their lists take memory in proportion to it."""
    return 1 + queries // (_MOST_LINES * SIDE)


def list_shapes(queries: int, keys: int) -> list[tuple[int, int, int]]:
    """Of one head's lists, by queries and by keys."""
    side = SIDE * block_growth(queries)
    rows, columns = ((size + side - 1) // side for size in (queries, keys))
    return [(rows, 2, columns + 1), (columns, 2, rows + 1)]


def _check_lists(given: dict[str, Any], settings: Settings, sizes: Sizes) -> None:
    if not given["attn_mask"] and settings.mask_function is None:
        raise InvalidValueError("A block_mask goes with the `attn_mask` or `mask_function` that it was made from.")
    if sizes.is_packed:
        raise UnsupportedError("A packed batch, with `query_offsets`, cannot have a `block_mask`.")
    for name, shape in zip(LISTS, list_shapes(sizes.queries, sizes.keys), strict=True):
        lists = given[name]
        suits = lists and lists.dtype is dtypes.int32 and not differ(lists.shape[2:], shape)
        if not (suits and broadcasts_to(lists.shape[:2], (prod(sizes.batch), sizes.heads))):
            raise InvalidValueError(f"`block_mask` was not made for scores of shape {sizes.scores}.")


def check_sinks(sinks: View, heads: int) -> None:
    if sinks.dtype not in NARROW_RESULTS:
        raise InvalidTypeError(f"`sinks` is {listed(NARROW_RESULTS)}, not {sinks.dtype}.")
    if differ(sinks.shape, (heads,)):
        raise InvalidValueError(f"`sinks` has one for each of the {heads} heads, not shape {sinks.shape}.")


def _check_scales(given: dict[str, Any], sizes: Sizes) -> None:
    sequences = given["query_offsets"].shape[0] - 1 if sizes.is_packed else prod(sizes.batch)
    for name, heads in zip(SCALES, (sizes.heads, sizes.key_heads, sizes.key_heads), strict=True):
        if (scale := given.get(name)) is None:
            continue
        if given["q"].dtype not in dtypes.FP8:
            raise InvalidValueError(f"`{name}` is for fp8 operands, and these are {given['q'].dtype}.")
        check_operand_scale(name, scale, (sequences, heads), "its sequences and heads")


def check_operand_scale(name: str, scale: Any, shape: tuple[int, ...], axes: str) -> None:
    if not isinstance(scale, View):
        if not 0 <= as_float(f"`{name}`", scale) <= _LARGEST_SCALE:
            raise InvalidValueError(f"`{name}` must be finite, and not negative; it is {scale}.")
    elif scale.dtype is not dtypes.float32:
        raise InvalidTypeError(f"`{name}` is a number or a float32 tensor, not {scale.dtype}.")
    elif not broadcasts_to(scale.shape, shape):
        raise InvalidValueError(f"`{name}` has shape {scale.shape}, which does not broadcast to {axes}, {shape}.")


def check_scale(scale: Any) -> None:
    if scale is not None and not -_LARGEST_SCALE <= as_float("scale", scale) <= _LARGEST_SCALE:
        raise InvalidValueError(f"scale must be finite, and at most {_LARGEST_SCALE:.0e} in size; it is {scale}.")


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
    check_scale(settings.scale)
    check_choice("align", settings.align, ("top_left", "bottom_right"))
    if settings.window is not None:
        check_window(settings.window)
    if settings.score_function is not None:
        takes = f"the scores, four indices and {len(inputs)} score_inputs"
        check_function("score_function", settings.score_function, 5 + len(inputs), takes)
    if settings.mask_function is not None:
        takes = f"four indices and {len(inputs)} score_inputs"
        check_function("mask_function", settings.mask_function, 4 + len(inputs), takes)
    elif inputs and settings.score_function is None:
        raise InvalidValueError("There are score_inputs, but no score_function or mask_function to take them.")
    for name, each in inputs.items():
        if each is None:
            raise InvalidTypeError(f"`{name}` must be a tensor or a number, not None.")


def check_window(window: Any) -> None:
    symbol: Any = getattr(sys.modules.get("torch"), "SymInt", int)
    is_pair = isinstance(window, tuple) and len(window) == 2
    sides = [side for side in window if side is not None] if is_pair else []
    if not is_pair or any(type(side) is bool or not isinstance(side, int | np.integer | symbol) for side in sides):
        raise InvalidTypeError(f"window is (left, right), each an int or None, not {window!r}.")
    if any(side < 0 for side in sides):
        raise InvalidValueError(f"window cannot have a negative size, and is {window}.", "None stands for no limit.")


def check_integers(name: str, tensor: View) -> None:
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
        check_integers(name, given[name])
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
