"""Checks on a paged cache and the tables that describe it. The sizes may be torch's symbols."""

from typing import Any

from tilewright import dtypes
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.attention.calls import MOST_TOKENS
from tilewright.kernels.attention.checks import MOST_PACKED_SEQUENCES, check_integers, check_operand_scale
from tilewright.runtime.planning.arguments import check_tensors, differ, listed, surely

SIXTEEN_BITS = dtypes.float16, dtypes.bfloat16
_MOST_ROWS = 2**30  # tokens times heads, which are counted in 32 bits


def check_tokens(name: str, x: Any) -> None:
    check_tensors(**{name: x})
    if x.dtype not in SIXTEEN_BITS:
        raise InvalidTypeError(f"`{name}` is {listed(SIXTEEN_BITS)}, not {x.dtype}.")
    if len(x.shape) != 3:
        raise InvalidValueError(f"`{name}` is [tokens, heads, size], not shape {x.shape}.")
    if surely(x.shape[0] * x.shape[1] > _MOST_ROWS):
        raise InvalidValueError(f"`{name}` has shape {x.shape}; its tokens times its heads may be {_MOST_ROWS:,}.")


def check_cache(given: dict[str, Any], name: str) -> None:
    """With the tokens of that name, which have been checked."""
    tokens, k, v = given[name], given["k_cache"], given["v_cache"]
    check_tensors(k_cache=k, v_cache=v)
    if k.dtype is not v.dtype or k.dtype not in (tokens.dtype, *dtypes.FP8):
        raise InvalidTypeError(
            f"`k_cache` and `v_cache` are both {listed((tokens.dtype, *dtypes.FP8))} for a `{name}` of {tokens.dtype}, "
            f"not {k.dtype} and {v.dtype}.",
            "A cache of uint8 can be viewed as the fp8 type that it holds." * (k.dtype is dtypes.uint8),
        )
    if len(k.shape) != 4 or differ(k.shape[:3], v.shape[:-1]) or surely(k.shape[1] < 1) or surely(k.shape[2] < 1):
        raise InvalidValueError(
            "`k_cache` and `v_cache` are [pages, page_size, key_heads, size], alike but for the size, and with at "
            f"least one slot and head in a page; they are {k.shape} and {v.shape}.",
            "For a cache with the heads first, pass cache.transpose(1, 2).",
        )
    if surely(tokens.shape[2] != k.shape[3]):
        raise InvalidValueError(f"The head size of `{name}` is {tokens.shape[2]}, and that of `k_cache` {k.shape[3]}.")
    for scale in ("k_scale", "v_scale"):
        if given[scale] is not None:
            check_operand_scale(scale, given[scale], k.shape[2:3], "the key heads")
    _check_tables(given, name)


def _check_tables(given: dict[str, Any], name: str) -> None:
    table, lengths, offsets = given["block_table"], given["key_lengths"], given["query_offsets"]
    check_tensors(block_table=table, key_lengths=lengths, **({} if offsets is None else {"query_offsets": offsets}))
    if table.dtype not in (dtypes.int32, dtypes.int64):
        raise InvalidTypeError(f"`block_table` is int32 or int64, not {table.dtype}.")
    if len(table.shape) != 2:
        raise InvalidValueError(f"`block_table` is [sequences, most pages], not shape {table.shape}.")
    check_integers("key_lengths", lengths)
    sequences, room = table.shape[0], table.shape[1] * given["k_cache"].shape[1]
    if surely(lengths.shape[0] != sequences):
        raise InvalidValueError(f"`key_lengths` has {lengths.shape[0]} elements, and `block_table` {sequences} rows.")
    if surely(room > MOST_TOKENS):
        raise InvalidValueError(f"A row of `block_table` has room for {room:,} tokens, of at most {MOST_TOKENS:,}.")
    if offsets is None:
        if surely(given[name].shape[0] != sequences):
            raise InvalidValueError(
                f"`{name}` has {given[name].shape[0]} tokens, and `block_table` {sequences} sequences.",
                "Without `query_offsets`, each sequence has one.",
            )
        return
    check_integers("query_offsets", offsets)
    if surely(offsets.shape[0] != sequences + 1) or surely(sequences > MOST_PACKED_SEQUENCES):
        raise InvalidValueError(
            f"`query_offsets` has {offsets.shape[0]:,} elements, and `block_table` {sequences:,} rows.",
            f"It has one more than there are sequences, of which there may be {MOST_PACKED_SEQUENCES:,}.",
        )
