"""What the delta rule's tests share: inputs, and a check of both passes against the float64 recurrence."""

from functools import partial

import torch
from attentions import moved, normal, running_on
from linear_attentions import both_passes

from tilewright import ops
from tilewright.kernels.delta_rule.reference import recurrence

NAMES = "q", "k", "v", "log_decay", "beta", "initial_state"


def unit(x, dtype=torch.float16):
    return torch.nn.functional.normalize(x.float(), dim=-1).to(dtype)


def operands(length, depth=64, width=None, *, batch=1, heads=1, key_heads=None, dtype=torch.float16, channels=False):
    """With keys that overlap, and decays slow enough for a state to matter some chunks later."""
    front, width = (batch, heads, length), depth if width is None else width
    q, k = unit(torch.randn(2, batch, heads if key_heads is None else key_heads, length, depth) + 0.4, dtype)
    gates = torch.rand(*front, *[depth] * channels) * -0.04, torch.rand(front)
    tensors = q, k, normal(*front, width, dtype=dtype), *gates, torch.randn(batch, heads, depth, width)
    return dict(zip(NAMES, tensors, strict=True))


def packed(inputs, sequences):
    """From a batch of one."""
    state = torch.randn(sequences, *inputs["initial_state"].shape[1:])
    return {name: inputs[name][0].transpose(0, 1).contiguous() for name in NAMES[:5]} | {"initial_state": state}


def with_state(q, k, v, log_decay, beta, initial_state=None, offsets=None):
    return ops.gated_delta_rule(
        q, k, v, log_decay, beta, initial_state=initial_state, return_state=True, offsets=offsets
    )


def errors(machine, inputs, *, wanted=NAMES, gradients=None, offsets=None):
    """What the op found, and each result's error as a multiple of the operands' epsilon."""
    inputs = {name: x for name, x in inputs.items() if x is not None}
    q, v, wanted = inputs["q"], inputs["v"], [name for name in wanted if name in inputs]
    state_shape = len(q) if offsets is None else len(offsets) - 1, v.shape[1], q.shape[-1], v.shape[-1]
    gradients = gradients or (normal(*v.shape, dtype=v.dtype), torch.randn(state_shape))
    doubles, weights = (
        {name: x.double() for name, x in inputs.items()},
        [x if x is None else x.double() for x in gradients],
    )
    exact = both_passes(partial(recurrence, offsets=offsets), doubles, weights, wanted)
    with running_on(machine):
        there = {name: moved(machine, x) for name, x in inputs.items()}
        function = partial(with_state, offsets=None if offsets is None else moved(machine, offsets))
        found = both_passes(function, there, moved(machine, tuple(gradients)), wanted)
    assert (found["out"].dtype, found["state"].dtype) == (q.dtype, torch.float32)
    assert all(found[name].shape == x.shape for name, x in exact.items())
    eps = max(torch.finfo(q.dtype).eps, 1e-6)
    return found, {name: float((found[name] - x).norm() / (x.norm() + 1e-300)) / eps for name, x in exact.items()}


def check(machine, inputs, *, allowed=1.5, **options):
    found, measured = errors(machine, inputs, **options)
    assert all(error <= allowed for error in measured.values()), measured
    return found
