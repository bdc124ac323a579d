"""The delta rule in float64, a token at a time, for checking the kernels."""

from itertools import pairwise
from typing import Any

from tilewright.harness.subjects import import_torch


def recurrence(
    q: Any, k: Any, v: Any, log_decay: Any, beta: Any, initial_state: Any = None, offsets: Any = None
) -> tuple[Any, Any]:
    """The output and the last state of `ops.gated_delta_rule`."""
    torch = import_torch()
    if offsets is not None:
        return _packed([q, k, v, log_decay, beta], initial_state, offsets.tolist())
    q, k = (x.double().repeat_interleave(v.shape[1] // max(x.shape[1], 1), 1) for x in (q, k))
    v, beta, decays = v.double(), beta.double(), log_decay.double().exp()
    state = q.new_zeros(*q.shape[:2], q.shape[3], v.shape[3]) if initial_state is None else initial_state.double()
    decays, rows = decays if decays.ndim == 4 else decays[..., None], [v[:, :, :0]]
    for query, key, value, decay, strength in zip(*(x.unbind(2) for x in (q, k, v, decays, beta)), strict=True):
        state = decay[..., None] * state
        state = state + key[..., None] * strength[..., None, None] * (value[..., None, :] - key[..., None, :] @ state)
        rows.append(query[..., None, :] @ state)
    return torch.cat(rows, 2), state


def _packed(tokens: list[Any], initial_state: Any, offsets: list[int]) -> tuple[Any, Any]:
    torch, v = import_torch(), tokens[2]
    out, states = v.new_zeros(v.shape, dtype=torch.float64), []
    for number, (start, stop) in enumerate(pairwise(offsets)):
        q, k, v, log_decay, beta = (x[None, start:stop].transpose(1, 2) for x in tokens)
        rows, state = recurrence(
            q, k, v, log_decay, beta, None if initial_state is None else initial_state[number, None]
        )
        out[start:stop] = rows[0].transpose(0, 1)
        states.append(state)
    return out, torch.cat(states)
