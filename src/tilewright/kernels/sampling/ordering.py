"""float32 numbers as unsigned integers in the same order. The two zeros have one key, since they tie."""

import tilewright as tw

_SIGN = 2**31


def key_of(x: tw.Value) -> tw.Value:
    bits = x.view(tw.uint32)
    return tw.where(bits >= _SIGN, ~bits + 1, bits + _SIGN)


def from_key(key: tw.Value) -> tw.Value:
    return tw.where(key >= _SIGN, key - _SIGN, ~key + 1).view(tw.float32)


def next_above(x: tw.Value) -> tw.Value:
    return from_key(key_of(x) + 1)
