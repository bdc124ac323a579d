"""What linear attention's tests share: inputs, and a check of both passes against the float64 recurrence."""

import torch
from attentions import moved, normal, running_on

from tilewright import ops
from tilewright.kernels.linear_attention.reference import recurrence

NAMES = "q", "k", "v", "log_decay", "initial_state"


def operands(length, depth=64, width=None, *, batch=1, heads=1, dtype=torch.float16):
    """With decays slow enough for a state to matter some chunks later."""
    front, width = (batch, heads, length), depth if width is None else width
    tokens = (normal(*front, size, dtype=dtype) for size in (depth, depth, width))
    return dict(zip(NAMES, (*tokens, torch.rand(front) * -0.04, torch.randn(batch, heads, depth, width)), strict=True))


def with_state(q, k, v, log_decay=None, initial_state=None):
    return ops.linear_attention(q, k, v, log_decay, initial_state=initial_state, return_state=True)


def both_passes(function, inputs, gradients, wanted):
    """By name. A gradient that is None leaves its result out of the loss."""
    inputs = {name: x.detach().requires_grad_(name in wanted) for name, x in inputs.items()}
    results = function(**inputs)
    found = dict(zip(("out", "state"), results, strict=True))
    if wanted:
        pairs = [(y, x) for y, x in zip(results, gradients, strict=True) if x is not None and y.requires_grad]
        used, weights = zip(*pairs, strict=True)
        parts = torch.autograd.grad(used, [inputs[name] for name in wanted], weights, materialize_grads=True)
        found |= {f"d_{name}": x for name, x in zip(wanted, parts, strict=True)}
    return {name: x.detach().cpu() for name, x in found.items()}


def assert_close(name, found, exact, dtype):
    """Within the type's rounding, overall and in each element."""
    assert found.shape == exact.shape, name
    if exact.numel():
        error, eps = found.double() - exact, max(torch.finfo(dtype).eps, 1e-6)
        assert error.norm() <= eps * exact.norm() * (1 + 8 / exact.numel() ** 0.5), name
        assert error.abs().max() <= 4 * eps * exact.abs().max(), name


def check(machine, inputs, *, wanted=NAMES, gradients=None):
    """Gives what the op found, and the right answers."""
    inputs = {name: x for name, x in inputs.items() if x is not None}
    (q, _, v, *_), wanted = inputs.values(), [name for name in wanted if name in inputs]
    gradients = gradients or (normal(*v.shape, dtype=v.dtype), torch.randn(*q.shape[:2], q.shape[3], v.shape[3]))
    doubles = {name: x.double() for name, x in inputs.items()}
    exact = both_passes(recurrence, doubles, [x if x is None else x.double() for x in gradients], wanted)
    with running_on(machine):
        there = {name: moved(machine, x) for name, x in inputs.items()}
        found = both_passes(with_state, there, moved(machine, tuple(gradients)), wanted)
    assert (found["out"].dtype, found["state"].dtype) == (q.dtype, torch.float32)
    for name, x in inputs.items():
        assert torch.equal(there[name].cpu(), x), name
    for name, x in found.items():
        assert_close(name, x, exact[name], max(q.dtype, x.dtype, key=lambda dtype: torch.finfo(dtype).eps))
    return found, exact


def placed(machine, inputs):
    return {name: moved(machine, x) for name, x in inputs.items()}


def check_compiled(machine, op, operands_of, names, *, lengths):
    """The second length must need no new graph."""
    torch.compiler.reset()
    compiled = torch.compile(op, fullgraph=True, dynamic=True)
    for length, stance in zip(lengths, ("default", "fail_on_recompile"), strict=True):
        inputs = placed(machine, operands_of(length, batch=2, heads=3))
        gradients = inputs["v"], inputs["initial_state"]
        with running_on(machine), torch.compiler.set_stance(stance):
            found, eager = (both_passes(function, inputs, gradients, names) for function in (compiled, op))
        assert all(torch.equal(found[name], eager[name]) for name in eager)
