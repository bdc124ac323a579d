"""Reads the new tokens a few steps behind the GPU, which therefore never waits for the host."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tilewright.errors import InvalidValueError
from tilewright.kernels.decoder.arguments import NO_TOKEN

_STEPS_AHEAD = 3  # at most so many are wasted after the last stop token


def _as_they_come(run: Callable[[int], None], tokens: Any, steps: int) -> Iterator[list[int]]:
    """`run(n)` writes `tokens[n + 1]`. Gives each such row."""
    if not tokens.is_cuda:
        for number in range(steps):
            run(number)
            yield tokens[number + 1].tolist()
        return
    reader, finished = torch.cuda.Stream(), deque[Any]()
    for number in range(steps):
        for later in range(number + len(finished), min(number + 1 + _STEPS_AHEAD, steps)):
            run(later)
            finished.append(torch.cuda.current_stream().record_event())
        finished.popleft().synchronize()
        with torch.cuda.stream(reader):  # on the kernels' own stream, the copy would wait for the later steps
            row = tokens[number + 1].tolist()
        yield row


def _unsound_logits(step: int, sequence: int) -> InvalidValueError:
    return InvalidValueError(
        f"Sequence {sequence} has logits that are NaN or infinite, after {step:,} new tokens.",
        "A model in float16 may have overflowed: load it with dtype=torch.bfloat16, which needs sm_80.",
    )


def until_stopped(run: Callable[[int], None], tokens: Any, stops: list[int], pad: int | None, streamer: Any) -> Any:
    """The new tokens, `[step, sequence]`. A sequence that has stopped is still computed, and padded here."""
    steps = len(tokens) - 1
    if not stops and streamer is None:
        for number in range(steps):
            run(number)
        if len(failures := (tokens[1:] == NO_TOKEN).nonzero()):
            raise _unsound_logits(*failures[0].tolist())
        return tokens[1:]
    rows, has_stopped = [], [False] * tokens.shape[1]
    for drawn in _as_they_come(run, tokens, steps):
        rows.append([pad if stopped else token for token, stopped in zip(drawn, has_stopped, strict=True)])
        if NO_TOKEN in rows[-1]:
            raise _unsound_logits(len(rows) - 1, rows[-1].index(NO_TOKEN))
        has_stopped = [stopped or token in stops for token, stopped in zip(drawn, has_stopped, strict=True)]
        if streamer is not None:
            streamer.put(torch.tensor(rows[-1]))
        if all(has_stopped):
            break
    if streamer is not None:
        streamer.end()
    return torch.tensor(rows)
