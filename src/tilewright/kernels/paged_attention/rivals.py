"""FlashInfer's kernels for a serving step, each planned beforehand."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tilewright.kernels.paged_attention.samples import LATENT, ROTARY, Sample, integers, offsets_of

Call = Callable[[], Any]
_WORKSPACE_BYTES = 2**28


def flashinfer_kernels(torch: Any, flashinfer: Any, sample: Sample) -> Iterator[Callable[[], Call]]:
    """Each builds and plans one, which may take a minute."""
    step, q, device = sample.step, sample.q, sample.q.device
    of_queries, of_pages = offsets_of(torch, step.counts, device), offsets_of(torch, step.pages, device)
    pages = torch.cat([row[:count] for row, count in zip(sample.table, step.pages, strict=True)])
    last = integers(torch, [(length - 1) % step.page_size + 1 for length in step.lengths], device)
    caches, scale = (sample.k_cache.transpose(1, 2), sample.v_cache.transpose(1, 2)), step.size**-0.5
    heads, types = (step.heads, step.key_heads, step.size), {"q_data_type": q.dtype, "kv_data_type": caches[0].dtype}

    def workspace() -> Any:
        return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)

    def decode() -> Call:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace(), "HND", use_tensor_cores=True, backend="fa2"
        )
        wrapper.plan(of_pages, pages, last, *heads, step.page_size, **types)
        return partial(wrapper.run, q, caches)

    def xqa() -> Call:
        given = q, caches, workspace(), sample.table, sample.lengths, max(step.lengths), scale, 1.0
        return partial(flashinfer.decode.xqa_batch_decode_with_kv_cache, *given, kv_layout="HND")

    def prefill(backend: str) -> Call:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), "HND", backend=backend)
        wrapper.plan(of_queries, of_pages, pages, last, *heads, step.page_size, causal=True, **types)
        return partial(wrapper.run, q, caches)

    def persistent() -> Call:
        wrapper = flashinfer.BatchAttention("HND", device)
        wrapper.plan(
            of_queries, of_pages, pages, sample.lengths, *heads, step.size, step.page_size, causal=True, **types
        )
        return lambda: wrapper.run(q, caches)[0]

    def latent() -> Call:
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(), backend="fa3")
        sizes = step.heads, LATENT, ROTARY, step.page_size
        wrapper.plan(of_queries, of_pages, pages, sample.lengths, *sizes, False, scale, q.dtype, q.dtype)
        parts = [part.contiguous() for x in (q, sample.k_cache[:, :, 0]) for part in x.split([LATENT, ROTARY], -1)]
        return partial(wrapper.run, *parts)

    if step.is_latent:
        yield latent
    elif step.queries:
        yield from (partial(prefill, "fa2"), partial(prefill, "fa3"), persistent)
    else:
        yield from (decode, xqa) if step.is_fp8 else (decode, xqa, persistent)
