"""What attention's tests share: the float64 formula, and a check of both passes against it."""

import os
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tilewright as tw
from tilewright import ops

# Spills are test_builds.py's business.
QUIET = pytest.mark.filterwarnings("ignore::tilewright.PerformanceWarning")
INF, NAN = float("inf"), float("nan")


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path_factory):
    """A seed. Parallel workers also share their compiled kernels, and keep to one core each."""
    threads = torch.get_num_threads()
    if "PYTEST_XDIST_WORKER" in os.environ:
        monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path_factory.getbasetemp().parent / "attention_kernels"))
        torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


def operands(queries, keys, depth=64, width=None, *, batch=1, heads=1, key_heads=None, dtype=torch.float16):
    sizes = (heads, queries, depth), (key_heads or heads, keys, depth), (key_heads or heads, keys, width or depth)
    return [normal(batch, *size, dtype=dtype) for size in sizes]


def integers(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def capped_alibi(scores, batch, head, query_index, key_index, slopes, cap):
    return cap * tw.tanh(scores / cap) - slopes[head] * abs(query_index - key_index) * (1 + batch)


def _capped_alibi(scores, batch, head, query_index, key_index, slopes, cap):
    return cap * torch.tanh(scores / cap) - slopes[head] * abs(query_index - key_index) * (1 + batch)


def every_third_hidden(scores, batch, head, query_index, key_index):
    return tw.where((query_index + key_index) % 3 == 0, -INF, scores)


def _every_third_hidden(scores, batch, head, query_index, key_index):
    return torch.where((query_index + key_index) % 3 == 0, -INF, scores)


_IN_TORCH = {capped_alibi: _capped_alibi, every_third_hidden: _every_third_hidden}


def _places(offsets, tokens):
    """For each token of a packed batch: its sequence or -1, its index in that, and that one's length."""
    token, offsets = torch.arange(tokens), offsets.long()
    sequence = torch.searchsorted(offsets, token, right=True) - 1
    sequence[sequence == len(offsets) - 1] = -1
    return sequence, token - offsets[sequence], offsets[sequence + 1] - offsets[sequence]


def formula(
    q, k, v, attn_mask=None, *, dropout_p=0.0, kept=None, is_causal=False, scale=None, enable_gqa=False,
    align="top_left", window=None, key_lengths=None, query_offsets=None, key_offsets=None, score_function=None,
    score_inputs=(), mask_function=None, sinks=None, **_,
):  # fmt: skip
    """The output and the log-sum-exp. `kept` is dropout's mask."""
    if query_offsets is not None:
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores.expand(*torch.broadcast_shapes(scores.shape[:-2], v.shape[:-2]), -1, -1)
    queries, keys = scores.shape[-2:]
    batch = torch.arange(scores.shape[:-3].numel()).view(*scores.shape[:-3], 1, 1, 1)
    row, column, seen = torch.arange(queries)[:, None], torch.arange(keys), torch.tensor(True)
    if key_lengths is not None:
        keys = key_lengths.clamp(0, keys).view(batch.shape)
        seen = column < keys
    if query_offsets is not None:
        batch, row, queries = (x[:, None] for x in _places(query_offsets, queries))
        key_batch, column, keys = _places(key_offsets, keys)
        seen = (batch == key_batch) & (batch >= 0)
    head = torch.arange(scores.shape[-3])[:, None, None] if scores.ndim > 2 else 0
    if score_function:  # one that uses only operators and indices runs in torch as it is
        scores = _IN_TORCH.get(score_function, score_function)(scores, batch, head, row, column, *score_inputs)
    if mask_function:
        seen = seen & mask_function(batch, head, row, column, *score_inputs)
    ahead = column - row - (keys - queries if align == "bottom_right" else 0)
    left, right = window or (None, None)
    for is_inside in (not is_causal or ahead <= 0, left is None or ahead >= -left, right is None or ahead <= right):
        seen = seen & is_inside
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask
    scores = scores.masked_fill(~seen, -INF)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    is_empty = (scores == -INF).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights, lse = scores.softmax(-1) * ~is_empty, scores.logsumexp(-1).masked_fill(is_empty[..., 0], -INF)
    weights = weights[..., : v.shape[-2]]
    out = (weights if kept is None else weights * kept / (1 - dropout_p)) @ v
    return (out, lse) if query_offsets is None else (out.transpose(0, 1), lse.T)


def moved(machine, x):
    """With its strides, its offset and whatever else lies in its storage."""
    if isinstance(x, tuple):
        return tuple(moved(machine, part) for part in x)
    if not isinstance(x, torch.Tensor):
        return x
    whole = x.detach().as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
    return whole.to("cuda" if machine.is_gpu else "cpu", copy=True).as_strided(x.shape, x.stride(), x.storage_offset())


@contextmanager
def running_on(machine):
    if machine.is_gpu:  # so that memory which nothing writes to shows
        poison = [torch.full((size,), -1, dtype=torch.int8, device="cuda") for size in (2**24, *[2**19] * 8)]
        del poison
    with machine.chosen(schedules=1) as run:
        yield run


def learnt_in(options, learns):
    """`learns` has "sinks", and numbers of score inputs."""
    return {f"d_{name}": options[name] if name == "sinks" else options["score_inputs"][name] for name in learns}


def both_passes(machine, q, k, v, attn_mask=None, *, d_out=None, d_lse=None, mask_gradient=False, learns=(), **options):
    """By name, on the CPU. Without `d_out` there is no backward pass."""
    inputs = dict(zip(("d_q", "d_k", "d_v", "d_mask"), moved(machine, (q, k, v, attn_mask)), strict=True))
    wanted = {name: x.requires_grad_() for name, x in inputs.items() if name != "d_mask" or mask_gradient}
    with running_on(machine):
        options = {name: moved(machine, value) for name, value in options.items()}
        wanted |= {name: x.requires_grad_() for name, x in learnt_in(options, learns).items()}
        out, lse = ops.attention(*inputs.values(), return_lse=True, **options)
    found = {"out": out, "lse": lse}
    if d_out is not None:
        results, gradients = ([out], (d_out,)) if d_lse is None else ([out, lse], (d_out, d_lse))
        found |= zip(wanted, torch.autograd.grad(results, [*wanted.values()], moved(machine, gradients)), strict=True)
    return {name: x.detach().cpu() for name, x in found.items()}


def dropout_mask(machine, seed, q, k, v, attn_mask=None, **options):
    """Which weights that seed keeps, read off from values that are rows of the identity."""
    is_packed = options.get("query_offsets") is not None
    keys, width, parts = v.shape[0 if is_packed else -2], v.shape[-1], []
    for start in range(0, keys, width):
        rows = (torch.arange(keys)[:, None] - start == torch.arange(width)).to(v.dtype)
        torch.manual_seed(seed)
        values = torch.empty_like(v).copy_(rows[:, None] if is_packed else rows)
        parts.append(both_passes(machine, q * 0, k, values, attn_mask, **options)["out"] != 0)
    kept = torch.cat(parts, -1)[..., :keys]
    return kept.transpose(0, 1) if is_packed else kept


def assert_close(name, found, exact, dtype):
    """Within the type's rounding, overall and in each element. Results that nearly cancel are judged by their terms."""
    assert found.shape == exact.shape, name
    assert torch.equal(found == -INF, exact == -INF), name
    eps = max(torch.finfo(dtype).eps, 2**-20)  # the exponentials are fast ones
    found, exact = found[exact != -INF].double(), exact[exact != -INF]
    if exact.numel():
        assert (found - exact).norm() <= 1.5 * eps * max(exact.norm(), 0.1 * exact.numel() ** 0.5, 1), name
        assert (found - exact).abs().max() <= 4 * eps * max(exact.abs().max(), 0.5), name


def _in_float64(x):
    return x.double() if x.is_floating_point() else x


def check(
    machine, q, k, v, attn_mask=None, *, backward=True, d_out=None, through_lse=False, mask_gradient=False, **options
):
    """Both passes against float64. In the formula's inputs, zeros stand for NaN."""
    inputs = {name: x.double().nan_to_num().requires_grad_() for name, x in (("d_q", q), ("d_k", k), ("d_v", v))}
    if mask_gradient:
        inputs["d_mask"] = attn_mask.double().requires_grad_()
    seed = int(torch.randint(2**31, ()))
    kept = dropout_mask(machine, seed, q, k, v, attn_mask, **options) if options.get("dropout_p") else None
    wide = {name: tree_map_only(torch.Tensor, _in_float64, value) for name, value in options.items()}
    inputs |= {name: x.requires_grad_() for name, x in learnt_in(wide, options.get("learns", ())).items()}
    out, lse = formula(*[*inputs.values()][:3], inputs.get("d_mask", attn_mask), kept=kept, **wide)
    exact, gradients = {"out": out, "lse": lse}, {}
    if backward:
        d_out, d_lse = normal(*out.shape, dtype=q.dtype) if d_out is None else d_out, torch.randn(lse.shape)
        gradients = {"d_out": d_out, "d_lse": d_lse if through_lse else None, "mask_gradient": mask_gradient}
        found = torch.autograd.grad([out, lse], [*inputs.values()], [d_out.double(), d_lse.double() * through_lse])
        exact |= zip(inputs, found, strict=True)
    torch.manual_seed(seed)
    results = both_passes(machine, q, k, v, attn_mask, **gradients, **options)
    assert results["out"].dtype == q.dtype
    for name, result in results.items():
        assert_close(name, result, exact[name].detach(), torch.float16 if name == "lse" else q.dtype)
    return results


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        self.calls.append((operator, arguments, result))
        return result

    @property
    def ours(self):
        return [call for call in self.calls if call[0].namespace == "tilewright"]
