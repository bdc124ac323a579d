"""What attention refuses. None of it needs a kernel."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops


def halves(*shape):
    return np.broadcast_to(np.float16(0), shape)


def unchanged(scores, batch, head, query_index, key_index):
    return scores


OFFSETS = np.array([0, 3, 8], np.int32)
PACKED = dict.fromkeys("qkv", halves(8, 4, 16)) | {"query_offsets": OFFSETS, "key_offsets": OFFSETS}
REFUSED = [
    ({"q": [1.0]}, TypeError, "`q` must be"),
    ({"k": None}, TypeError, "`k` must be"),
    ({"attn_mask": 0.0}, TypeError, "`attn_mask` must be"),
    (dict.fromkeys("qkv", np.zeros((4, 16), np.float64)), TypeError, "not float64"),
    ({"v": np.zeros((8, 16), np.float32)}, TypeError, "float16, float16 and float32"),
    ({"q": halves(16)}, ValueError, "at least the axes"),
    ({"k": halves(2, 4, 8, 24)}, ValueError, "same head size"),
    ({"v": halves(2, 4, 9, 16)}, ValueError, "same length"),
    ({"k": halves(3, 4, 8, 16)}, ValueError, "batch axes"),
    (dict.fromkeys("kv", halves(2, 2, 8, 16)), ValueError, "enable_gqa=True"),
    (dict.fromkeys("kv", halves(2, 3, 8, 16)) | {"enable_gqa": True}, ValueError, "must divide"),
    (dict.fromkeys("kv", halves(2, 0, 8, 16)) | {"enable_gqa": True}, ValueError, "must divide"),
    ({"k": halves(2, 2, 8, 16), "enable_gqa": True}, ValueError, "same number of heads"),
    ({"v": halves(8, 513)}, ValueError, "head size of `v` is 513"),
    (dict.fromkeys("qk", halves(8, 0)), ValueError, "head size of `q` is 0"),
    (dict.fromkeys("kv", halves(2**29 + 1, 16)), ValueError, "`k` has 536,870,913 tokens"),
    ({"q": halves(2**26, 2, 4, 8, 16)}, ValueError, "heads in all"),
    ({"attn_mask": np.zeros((8, 8), np.int32)}, TypeError, "`attn_mask` is bool"),
    ({"attn_mask": np.zeros((8, 8))}, TypeError, "not float64"),
    ({"attn_mask": halves(8, 7)}, ValueError, "`attn_mask` has shape"),
    ({"attn_mask": halves(1, 2, 4, 8, 8)}, ValueError, "`attn_mask` has shape"),
    *(({"dropout_p": p}, ValueError, "dropout_p is from 0 to 1") for p in (-0.1, 1.5, np.nan)),
    *(({"dropout_p": p}, TypeError, "dropout_p must be") for p in (None, True)),
    *(({name: "yes"}, TypeError, name) for name in ("is_causal", "enable_gqa", "return_lse", "deterministic")),
    *(({"scale": scale}, ValueError, "scale must be finite") for scale in (np.inf, np.nan, 1e300)),
    ({"scale": np.ones(1)}, TypeError, "scale"),
    ({"align": "bottom"}, ValueError, "align is 'top_left' or 'bottom_right'"),
    *(({"window": window}, ValueError, "window cannot have a negative") for window in [(-5, 2), (None, -1)]),
    *(({"window": window}, TypeError, "window is") for window in [4, (4,), (1.5, 0), (True, 0), "ab"]),
    ({"key_lengths": [8, 8]}, TypeError, "`key_lengths` must be"),
    ({"key_lengths": np.ones(2)}, TypeError, "`key_lengths` is int32 or int64"),
    ({"key_lengths": OFFSETS}, ValueError, "`key_lengths` has 3 elements"),
    ({"key_lengths": np.ones((2, 1), np.int32)}, ValueError, "`key_lengths` has one axis"),
    (PACKED | {"key_offsets": None}, ValueError, "both `query_offsets` and `key_offsets`"),
    (PACKED | {"key_offsets": OFFSETS[:2]}, ValueError, "`key_offsets` has 2"),
    (PACKED | {"query_offsets": OFFSETS[:0], "key_offsets": OFFSETS[:0]}, ValueError, "`query_offsets` has 0"),
    (PACKED | {"query_offsets": OFFSETS.astype(np.int16)}, TypeError, "`query_offsets` is int32"),
    (PACKED | {"q": halves(1, 4, 8, 16)}, ValueError, r"`q` is \[tokens, heads, size\]"),
    (PACKED | {"attn_mask": halves(8, 8)}, NotImplementedError, "`attn_mask`"),
    (PACKED | {"key_lengths": OFFSETS[:2]}, NotImplementedError, "`key_lengths`"),
    ({"score_function": "tanh"}, TypeError, "score_function must be a function"),
    ({"score_function": unchanged, "score_inputs": (1.0,)}, TypeError, "score_function is called with"),
    ({"score_function": lambda *_: 0, "score_inputs": (None,)}, TypeError, r"score_inputs\[0\]"),
    ({"score_function": lambda *_: 0, "score_inputs": ("a",)}, TypeError, r"score_inputs\[0\]"),
    ({"score_function": lambda scores, *_: scores > 0}, TypeError, "must return floats"),
    ({"score_inputs": (1.0,)}, ValueError, "no score_function"),
    ({"score_inputs": OFFSETS}, TypeError, "score_inputs is a tuple"),
]


@pytest.mark.parametrize(("changes", "kind", "message"), REFUSED)
def test_refused_by_name(changes, kind, message):
    with tw.simulate("sm_90"), pytest.raises(tw.Error, match=message) as raised:
        ops.attention(**dict.fromkeys("qkv", np.zeros((2, 4, 8, 16), np.float16)) | changes)
    assert isinstance(raised.value, kind)


def test_cpu_arrays_need_the_simulator():
    with pytest.raises(tw.Error, match="simulate"):
        ops.attention(*[halves(8, 16)] * 3)
