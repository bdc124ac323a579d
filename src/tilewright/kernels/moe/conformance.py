"""A report's cases for `moe` behind its router: both passes against float64."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tilewright.harness.judging import Expected, judge
from tilewright.harness.outcomes import Case, Outcome
from tilewright.harness.subjects import Subject, import_torch
from tilewright.kernels.moe.op import moe
from tilewright.kernels.moe.reference import exact_moe, exact_router
from tilewright.kernels.moe.router_op import moe_router

_SECONDS = 900
_SHAPES = {  # tokens, hidden, inner, experts and top: on a GPU, and simulated
    "many tokens": ((1500, 520, 264, 12, 3), (90, 72, 40, 3, 2)),
    "few tokens": ((13, 520, 264, 64, 6), (5, 72, 40, 8, 2)),
}
_FORMS: dict[str, dict[str, Any]] = {
    "swiglu": {},
    "geglu": {"activation": "geglu"},
    # Where rounding carries a value across the limit, its slope jumps. So this one is out of reach.
    "gpt-oss": {"activation": "clamped_swiglu", "interleaved": True, "limit": 20.0},
}
_NAMES = "out", "d_logits", "d_x", "d_w_up", "d_w_down", "d_bias_up", "d_bias_down"


def _check(subject: Subject, form: str, shape: str) -> Outcome:
    torch, (tokens, hidden, inner, count, top) = import_torch(), subject.size(*_SHAPES[shape])
    logits, (x, d_out) = torch.randn(tokens, count) + torch.randn(count), torch.randn(2, tokens, hidden).half()
    learnt = [torch.randn(count, n, k).div(k**0.5).half() for n, k in ((2 * inner, hidden), (hidden, inner))]
    if form == "gpt-oss":
        learnt = [*(each.mT.contiguous().mT for each in learnt), *(torch.randn(w.shape[:2]).half() for w in learnt)]

    def both_passes(router: Callable[..., Any], layer: Callable[..., Any], d_out: Any, *given: Any) -> list[Any]:
        leaves = [each.detach().requires_grad_() for each in given]
        biases = dict(zip(("bias_up", "bias_down"), leaves[4:], strict=False))
        out = layer(*leaves[1:4], *router(leaves[0], top), **biases, **_FORMS[form])
        return [out.detach(), *torch.autograd.grad(out, leaves, d_out)]

    tensors = d_out, logits, x, *learnt
    exact = both_passes(exact_router, exact_moe, *(each.double() for each in tensors))
    expected = (Expected(name, each, 2**-9) for name, each in zip(_NAMES, exact, strict=False))
    return judge(subject.runs(partial(both_passes, moe_router, moe), *tensors), *expected)


def cases(subject: Subject) -> Iterator[Case]:
    for form in _FORMS:
        for shape in _SHAPES:
            yield Case(f"moe {form}, {shape}", "moe", partial(_check, subject, form, shape), _SECONDS)
