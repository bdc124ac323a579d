"""The batches that the benchmarks train on, and the time of a step."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

ROWS, LENGTH = 4, 4096
_ENDS = 0, 0.06, 0.3, 0.41, 0.75, 0.78, 1  # of the documents in a packed row
_FILLED = 1, 0.9, 0.66, 0.45  # of each padded row


def batches_of(torch: Any, vocabulary: int) -> dict[str, dict[str, Any]]:
    """Each has as many tokens. Packed ones are one long row, as transformers' own collator makes them."""
    tokens = torch.randint(vocabulary, (ROWS, LENGTH), device="cuda")
    positions = torch.arange(LENGTH, device="cuda")
    is_token = torch.stack([positions < round(share * LENGTH) for share in _FILLED])
    ends = sorted({round((row + end) * LENGTH) for row in range(ROWS) for end in _ENDS})
    restarting = torch.cat([positions[: stop - start] for start, stop in pairwise(ends)])[None]
    packed = {"input_ids": tokens.view(1, -1), "labels": tokens.view(1, -1), "position_ids": restarting}
    offsets = torch.tensor(ends, dtype=torch.int32, device="cuda")

    def padded(mask: Any) -> dict[str, Any]:
        predicted = mask & mask.roll(1, 1)  # a label after padding would be predicted from it
        return {"input_ids": tokens, "labels": tokens.where(predicted, -100), "attention_mask": mask.long()}

    return {
        "dense": {"input_ids": tokens, "labels": tokens},
        "padded on the right": padded(is_token),
        "padded on the left": padded(is_token.flip(1)),
        "packed, by position ids": packed,
        "packed, by `cu_seq_lens`": packed | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
    }


def seconds_of(torch: Any, step: Callable[[], object]) -> float:
    """By the host's clock, since building a mask may synchronise."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start
