"""Score functions and mask functions that the library itself passes to attention. They share its `score_inputs`."""

from typing import Any

import tilewright as tw


def unchanged(scores: tw.Value, *others: Any) -> tw.Value:
    """It has the scale applied to each score, as one that is negative or tiny must be."""
    return scores


def soft_cap(
    scores: tw.Value, batch: tw.Value, head: tw.Value, query_index: tw.Value, key_index: tw.Value, *inputs: Any
) -> tw.Value:
    """The last input is the cap."""
    cap: tw.Value = inputs[-1]
    return cap * tw.tanh(scores * (1 / cap))


def same_document(
    batch: tw.Value, head: tw.Value, query_index: tw.Value, key_index: tw.Value, documents: tw.Tensor, *others: Any
) -> tw.Value:
    seen: tw.Value = documents[batch, query_index] == documents[batch, key_index]
    return seen
