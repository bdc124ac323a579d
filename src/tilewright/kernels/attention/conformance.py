"""A report's cases for attention: both passes against the float64 formula."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal

from tilewright.harness.judging import Expected, judge
from tilewright.harness.outcomes import Case, Outcome
from tilewright.harness.subjects import Subject, import_torch
from tilewright.kernels.attention.op import attention
from tilewright.targets import Feature, as_target

_SECONDS, _SECONDS_BY_FMA = 240, 900  # without tensor cores, a kernel takes minutes to compile


@dataclass(frozen=True)
class Variant:
    size: int
    is_causal: bool = False
    batch: Literal["even", "packed", "key_lengths"] = "even"
    is_decoding: bool = False
    heads_for_each_key: int = 1
    prefers_bfloat16: bool = True


_VARIANTS = {
    "full, size 64, float16": Variant(64, prefers_bfloat16=False),
    "full, size 128": Variant(128),
    "causal, size 64": Variant(64, is_causal=True),
    "causal, size 128, grouped heads": Variant(128, is_causal=True, heads_for_each_key=2),
    "causal, size 256": Variant(256, is_causal=True),
    "full, size 40": Variant(40),
    "packed, causal": Variant(128, is_causal=True, batch="packed"),
    "key_lengths": Variant(64, batch="key_lengths"),
    "decoding, key_lengths": Variant(128, batch="key_lengths", is_decoding=True, heads_for_each_key=2),
}


def cases(subject: Subject) -> Iterator[Case]:
    seconds = _SECONDS if as_target(subject.target).has(Feature.MMA_VOLTA) else _SECONDS_BY_FMA
    for name, variant in _VARIANTS.items():
        yield Case(f"attention {name}", "attention", partial(check_attention, subject, variant), seconds)


def check_attention(subject: Subject, variant: Variant) -> Outcome:
    torch = import_torch()
    dtype = subject.sixteen_bit_dtype(variant.prefers_bfloat16)
    lengths, heads = subject.size([900, 130, 1, 333, 512, 777], [70, 9]), subject.size(16, 2)
    if variant.is_decoding:
        lengths, heads = [length * subject.size(20, 4) for length in lengths[:2]], 2
    keys, is_packed = max(lengths), variant.batch == "packed"
    # With heads after tokens, as a model holds them.
    k_front = (sum(lengths),) if is_packed else (len(lengths), keys)
    q_front = (len(lengths), 1) if variant.is_decoding else k_front
    q, d_out = (torch.randn(*q_front, heads, variant.size).to(dtype) for _ in range(2))
    k, v = (torch.randn(*k_front, heads // variant.heads_for_each_key, variant.size).to(dtype) for _ in range(2))
    counts = [0, *accumulate(lengths)] if is_packed else lengths

    def both_passes(q: Any, k: Any, v: Any, d_out: Any, counts: Any) -> list[Any]:
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        call = partial(attention, is_causal=variant.is_causal, enable_gqa=variant.heads_for_each_key > 1)
        if is_packed:
            out = call(*inputs, query_offsets=counts, key_offsets=counts)
        else:
            filled = counts if variant.batch == "key_lengths" else None
            out = call(*(x.transpose(1, 2) for x in inputs), key_lengths=filled).transpose(1, 2)
        return [out, *torch.autograd.grad(out, inputs, d_out)]

    if is_packed:
        places: list[Any] = [(slice(*ends),) * 2 for ends in pairwise(counts)]
    else:
        places = [(i, (i, slice(n if variant.batch == "key_lengths" else keys))) for i, n in enumerate(lengths)]
    exact = [torch.zeros(x.shape, dtype=torch.float64) for x in (q, q, k, v)]
    for of_queries, of_keys in places:
        found = _formula(torch, variant, q[of_queries], k[of_keys], v[of_keys], d_out[of_queries])
        for whole, place, part in zip(exact, (of_queries, of_queries, of_keys, of_keys), found, strict=True):
            whole[place] = part
    runs = subject.runs(both_passes, q, k, v, d_out, torch.tensor(counts, dtype=torch.int32))
    names, tolerance = ("out", "d_q", "d_k", "d_v"), 1.5 * torch.finfo(dtype).eps
    return judge(runs, *(Expected(name, each, tolerance) for name, each in zip(names, exact, strict=True)))


def _formula(torch: Any, variant: Variant, q: Any, k: Any, v: Any, d_out: Any) -> list[Any]:
    """The output and the three gradients, for one sequence as `[tokens, heads, size]`."""
    inputs = [x.double().requires_grad_() for x in (q, k, v)]
    k, v = (x.repeat_interleave(variant.heads_for_each_key, 1) for x in inputs[1:])
    scores = torch.einsum("qhd,khd->hqk", inputs[0], k) * variant.size**-0.5
    if variant.is_causal:
        scores = scores + torch.full(scores.shape[1:], -torch.inf).triu(1)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
    return [out.detach(), *torch.autograd.grad(out, inputs, d_out.double())]
