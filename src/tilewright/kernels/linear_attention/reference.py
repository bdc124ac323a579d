"""Linear attention in float64, a token at a time, for checking the kernels."""

from typing import Any

from tilewright.harness.subjects import import_torch


def recurrence(q: Any, k: Any, v: Any, log_decay: Any = None, initial_state: Any = None) -> tuple[Any, Any]:
    """The output and the last state of `ops.linear_attention`."""
    torch = import_torch()
    q, k, v = q.double(), k.double(), v.double()
    state = q.new_zeros(*q.shape[:2], q.shape[3], v.shape[3]) if initial_state is None else initial_state.double()
    decays, rows = q.new_ones(q.shape[:3]) if log_decay is None else log_decay.double().exp(), [v[:, :, :0]]
    decays = decays if decays.ndim == 4 else decays[..., None]
    for query, key, value, decay in zip(*(x.unbind(2) for x in (q, k, v, decays)), strict=True):
        state = decay[..., None] * state + key[..., None] * value[..., None, :]
        rows.append(query[..., None, :] @ state)
    return torch.cat(rows, 2), state
