from contextlib import nullcontext

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright import ops
from tilewright.kernels.paged_attention.samples import Sample, Step


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    with tw.simulate("sm_80") if request.param == "cpu" else nullcontext():
        yield request.param


def assert_right(sample, out):
    exact = torch.cat([sample.exact(torch, sequence) for sequence in range(len(sample.step.lengths))])
    assert (out - exact).norm() <= 1e-3 * exact.norm()


@pytest.mark.parametrize("is_latent", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_compiled_layer_appends_and_attends(device, is_latent):
    def layer(k, v, q, k_cache, v_cache, table, lengths):
        v_cache, written = (k_cache[..., :512], k_cache[..., 512:]) if is_latent else (v_cache, k_cache)
        ops.append_paged_kv(k, v, written, v_cache, table, lengths)
        return ops.paged_attention(q, k_cache, v_cache, table, lengths)

    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    for lengths in ([20, 3], [5, 33, 17]):
        sample = Sample.of(torch, Step(lengths, None, 2, 1, 576 if is_latent else 64), torch.half, device)
        k, v = (torch.randn(len(lengths), 1, size, device=device).half() for size in (64, 512 if is_latent else 64))
        v_cache = None if is_latent else sample.v_cache
        assert_right(sample, compiled(k, v, sample.q, sample.k_cache, v_cache, sample.table, sample.lengths))
        assert torch.equal(sample.v_cache[sample.table[1, (lengths[1] - 1) // 16], (lengths[1] - 1) % 16], v[1])


def test_there_is_no_gradient(device):
    q, *others = Sample.of(torch, Step([20, 3], None, 2, 1, 64), torch.half, device).arrays
    with pytest.raises(tw.UnsupportedError, match="paged_attention"):
        ops.paged_attention(q.requires_grad_(), *others).sum().backward()


def test_shapes_and_flops_with_no_data():
    sample = Sample.of(torch, Step([100, 3], [7, 1], 16, 1, 576, 64), torch.bfloat16, "meta")
    with FlopCounterMode(display=False) as counter:
        out, lse = ops.paged_attention(*sample.arrays, query_offsets=sample.offsets, return_lse=True)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((8, 16, 512), torch.bfloat16, (8, 16), torch.float32)
    assert counter.get_total_flops() == 2 * 8 * 16 * 128 * (576 + 512)


@pytest.mark.exhaustive
def test_mla_reads_its_cache_once():
    q, k, v, *tables = Sample.of(torch, Step([128], None, 16, 1, 576, 64), torch.half, "cpu").arrays
    read = []
    for values in (v, v.clone()):
        with tw.simulate("sm_80") as run:
            ops.paged_attention(q, k, values, *tables)
        read.append(sum(line.global_bytes for line in run.profile.values()))
    assert read[1] - read[0] >= v.numel() * 2 * 0.99
    assert read[0] < 1.05 * (k.nbytes + 2 * q.nbytes)


@pytest.mark.gpu
def test_one_graph_serves_any_lengths():
    longest = Step([20000, 3000, 3000, 3000], [1, 1, 1, 197])
    sample = Sample.of(torch, longest, torch.half, "cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ops.paged_attention(*sample.arrays, query_offsets=sample.offsets)
    for lengths, queries in (longest[:2], ([1, 60, 3000, 138], [1, 60, 1, 138]), ([7000, 50, 51, 52], [50] * 4)):
        sample.lengths.copy_(torch.tensor(lengths))
        sample.offsets.copy_(torch.tensor([0, *queries]).cumsum(0))
        out.fill_(torch.nan)
        graph.replay()
        assert_right(Sample(Step(lengths, queries), *sample.arrays, sample.offsets), out)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [1, 16])
def test_a_cache_of_more_than_2_to_the_31_elements(page_size):
    small = Sample.of(torch, Step([900, 77], page_size=page_size), torch.half, "cuda")
    first = 2**31 // small.k_cache[0].numel() + 5
    caches = [torch.empty(first + len(x), *x.shape[1:], dtype=x.dtype, device="cuda") for x in small.arrays[1:3]]
    caches[0][first:], caches[1][first:] = small.arrays[1:3]
    assert_right(small, ops.paged_attention(small.q, *caches, small.table + first, small.lengths))


@pytest.mark.gpu
def test_many_sequences_and_a_long_prompt():
    for step in (Step([3, 17] * 35000, None, 2, 1, 64), Step([6000, 9000], [6000, 1], 16, 2)):
        sample = Sample.of(torch, step, torch.half, "cuda")
        out = ops.paged_attention(*sample.arrays, query_offsets=sample.offsets)
        for sequence in (0, len(step.lengths) - 1):
            exact = sample.exact(torch, sequence)
            assert (out[sample.rows_of(sequence)] - exact).norm() <= 1e-3 * exact.norm()
