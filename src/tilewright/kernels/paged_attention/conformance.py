"""A report's cases for paged attention: new tokens are appended, and then attend, against the float64 formula."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilewright.harness.judging import Expected, judge
from tilewright.harness.outcomes import Case, Outcome
from tilewright.harness.subjects import Subject, import_torch
from tilewright.kernels.paged_attention.append_op import append_paged_kv
from tilewright.kernels.paged_attention.op import paged_attention
from tilewright.kernels.paged_attention.samples import LATENT, ROTARY, Sample, Step
from tilewright.targets import Feature, as_target

_SECONDS, _SECONDS_BY_FMA = 240, 900


def cases(subject: Subject) -> Iterator[Case]:
    lengths, queries = subject.size(([9000, 130, 1, 333, 2048], [1, 130, 1, 7, 300]), ([270, 20], [1, 20]))
    usual = Step(lengths, heads=subject.size(32, 4), key_heads=subject.size(8, 1))
    steps = {
        "decoding": usual,
        "decoding, pages of 1": usual._replace(page_size=1),
        "decoding, fp8": usual._replace(is_fp8=True),
        "mixed": usual._replace(queries=queries),
        "MLA": Step(lengths, None, subject.size(128, 16), 1, LATENT + ROTARY, 64),
    }
    seconds = _SECONDS if as_target(subject.target).has(Feature.MMA_VOLTA) else _SECONDS_BY_FMA
    for name, step in steps.items():
        yield Case(f"paged_attention {name}", "paged_attention", partial(check_step, subject, step), seconds)


def check_step(subject: Subject, step: Step) -> Outcome:
    torch = import_torch()
    dtype = subject.sixteen_bit_dtype()
    sample, sequences = Sample.of(torch, step, dtype, "cpu"), range(len(step.lengths))
    exact = torch.cat([sample.exact(torch, sequence) for sequence in sequences])
    places = [(s, at) for s in sequences for at in range(step.lengths[s] - step.counts[s], step.lengths[s])]
    rows, positions = torch.tensor(places).T
    slots = sample.table[rows, positions // step.page_size].long(), positions % step.page_size
    caches = [sample.k_cache[..., LATENT:] if step.is_latent else sample.k_cache, sample.v_cache]
    new = [cache.view(torch.uint8)[slots].view(cache.dtype).to(dtype) for cache in caches]
    for cache in caches:
        cache.view(torch.uint8)[slots] = 0xFF  # NaN, until they are appended

    def serve(k: Any, v: Any, q: Any, k_cache: Any, v_cache: Any, table: Any, lengths: Any, offsets: Any = None) -> Any:
        v_cache, written = (k_cache[..., :LATENT], k_cache[..., LATENT:]) if step.is_latent else (v_cache, k_cache)
        append_paged_kv(k, v, written, v_cache, table, lengths, query_offsets=offsets)
        return [paged_attention(q, k_cache, v_cache, table, lengths, query_offsets=offsets)]

    runs = subject.runs(serve, *new, *sample.arrays, *[sample.offsets] * bool(step.queries))
    return judge(runs, Expected("out", exact, 1.5 * torch.finfo(dtype).eps))
