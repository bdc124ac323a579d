"""attention as today's models use it, forward and backward together: few key heads, masks, packed batches; and fp8."""

import importlib
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from tilewright.harness.gpu import native_target, sixteen_bit_type
from tilewright.harness.skipping import Skipped, or_skipped, skips_in, trying_rival
from tilewright.harness.tables import Ratios, Table, error_text, ratio_text, shape_text
from tilewright.harness.timing import check_error, device_seconds
from tilewright.kernels.attention.op import attention
from tilewright.kernels.attention.rivals import exact
from tilewright.targets import Feature

Shape = tuple[int, int, int, int, int, int]  # batch, heads, key heads, length, and the sizes of keys and values
Row = tuple[list[str], float]

GROUPED: list[Shape] = [
    (batch, heads, key_heads, length, 128, 128)
    for heads, key_heads, length in ((32, 8, 4096), (28, 4, 4096), (16, 2, 2048), (8, 1, 8192))
    for batch in (1, 4)
]
HEAD_SIZES: list[Shape] = [(4, 16, 16, 4096, *sizes) for sizes in ((96, 96), (192, 192), (192, 128), (256, 256))]
LONG: Shape = (1, 16, 16, 16384, 128, 128)
_HEADINGS = "Shape", "Case", "ms", "The rival's", "Ratio", "Error"
_TIMING: dict[str, Any] = {"rounds": 5, "rest_seconds": 0.02}


def _operands(torch: Any, shape: Shape) -> list[Any]:
    """q, k, v and the output's gradient, with the tokens outside the heads, as a model has them."""
    batch, heads, key_heads, length, depth, width = shape
    sizes, dtype = ((heads, depth), (key_heads, depth), (key_heads, width), (heads, width)), sixteen_bit_type(torch)
    return [
        torch.randn(batch, length, *each, dtype=getattr(torch, dtype), device="cuda").transpose(1, 2) for each in sizes
    ]


def _error(torch: Any, found: Sequence[Any], tensors: Sequence[Any], is_causal: bool, seen: Any) -> float:
    """The worst, in the first key head and its group."""
    q, k, v, d_out = (x[0] for x in tensors)
    group = [exact(torch, q[h], k[0], v[0], d_out[h], is_causal, seen) for h in range(len(q) // len(k))]
    expected: Any = (*group[0][:2], sum(each[2] for each in group), sum(each[3] for each in group))
    return max(float((x[0, 0].double() - e).norm() / e.norm()) for x, e in zip(found, expected, strict=False))


def _row(shape: Shape, case: str, ours: float, theirs: float, error: float) -> Row:
    cells = f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", ratio_text(theirs / ours), error_text(error)
    return [shape_text(shape), case, *cells], theirs / ours


def both_passes(
    torch: Any, shape: Shape, case: str, ours: Callable[..., Any], theirs: Callable[..., Any], seen: Any = None
) -> Row:
    """It is causal, unless `seen` has the mask."""
    *inputs, d_out = tensors = _operands(torch, shape)

    def step(function: Callable[..., Any], _: int = 0) -> list[Any]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = function(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, d_out)]

    error = _error(torch, step(ours), tensors, seen is None, seen)
    check_error(error, torch.finfo(d_out.dtype).eps, f"{case} attention at {shape}")
    with trying_rival(torch):
        step(theirs)
    seconds = device_seconds(torch, [partial(step, ours), partial(step, theirs)], 2, **_TIMING)
    return _row(shape, case, seconds[0], seconds[1], error)


def _against_cudnn(torch: Any, shape: Shape) -> Row:
    def cudnn(*inputs: Any) -> Any:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

    return both_passes(torch, shape, "causal", partial(attention, is_causal=True, enable_gqa=True), cudnn)


def _in_one_document(batch: Any, head: Any, i: Any, j: Any, document: Any) -> Any:
    return (document[i] == document[j]) & (j <= i)


def _in_a_chosen_block(batch: Any, head: Any, i: Any, j: Any, chosen: Any) -> Any:
    return chosen[i // 128, j // 128]


def _offsets(count: int, tokens: int) -> list[int]:
    """Of documents whose lengths are from a quarter of their mean to seven quarters."""
    draw = random.Random(0)
    ends = list(accumulate((draw.uniform(1, 7) for _ in range(count)), initial=0))
    return [round(end / ends[-1] * tokens) for end in ends]


def _documents(torch: Any, count: int) -> tuple[Any, Any]:
    """Their offsets, and each token's."""
    offsets = torch.tensor(_offsets(count, LONG[3]), dtype=torch.int32, device="cuda")
    return offsets, torch.bucketize(torch.arange(LONG[3], device="cuda"), offsets, right=True, out_int32=True)


def _dense(torch: Any, function: Callable[..., Any], table: Any) -> Any:
    positions = torch.arange(LONG[3], device="cuda")
    return function(0, 0, positions[:, None], positions, table)


def _against_flex(torch: Any, pattern: str, form: str) -> Row:
    """Ours classifies its mask in every call; theirs has its block mask made beforehand."""
    function, table = _in_one_document, _documents(torch, 10)[1]
    if pattern != "10 documents":
        blocks = LONG[3] // 128
        function = _in_a_chosen_block  # type: ignore[assignment]
        table = (torch.rand(blocks, blocks, device="cuda") < 0.15) | torch.eye(blocks, dtype=torch.bool, device="cuda")
    seen = _dense(torch, function, table)
    how = {"attn_mask": seen} if form == "a tensor" else {"mask_function": function, "score_inputs": (table,)}
    with trying_rival(torch):
        theirs = _flex(torch, lambda b, h, i, j: function(b, h, i, j, table))
    return both_passes(torch, LONG, f"{pattern}, as {form}", partial(attention, **how), theirs, seen)


def _flex(torch: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    blocks = flex.create_block_mask(function, None, None, LONG[3], LONG[3], device="cuda")
    return partial(torch.compile(flex.flex_attention, dynamic=False), block_mask=blocks)


def _against_flash(torch: Any, count: int) -> Row:
    (offsets, document), longest = _documents(torch, count), 2 * LONG[3] // count

    def packed(function: Callable[..., Any], *inputs: Any) -> Any:
        return function(*(x.squeeze(0).transpose(0, 1) for x in inputs)).transpose(0, 1)[None]  # x[0]'s gradient copies

    def flash(*inputs: Any) -> Any:
        return torch.ops.aten._flash_attention_forward(*inputs, offsets, offsets, longest, longest, 0.0, True, False)[0]

    ours = partial(attention, is_causal=True, query_offsets=offsets, key_offsets=offsets)
    seen = _dense(torch, _in_one_document, document)
    return both_passes(torch, LONG, f"{count} documents", partial(packed, ours), partial(packed, flash), seen)


def _fp8_against_ours(torch: Any, shape: Shape) -> Row:
    """The error includes the rounding of the inputs."""
    *inputs, _ = tensors = _operands(torch, shape)
    scales = [x.abs().amax((2, 3)).float() / 448 for x in inputs]
    narrow = [(x / scale[..., None, None]).to(torch.float8_e4m3fn) for x, scale in zip(inputs, scales, strict=True)]
    ours = partial(attention, *narrow, q_scale=scales[0], k_scale=scales[1], v_scale=scales[2])
    error = _error(torch, [ours()], tensors, False, None)
    check_error(error, 0.08, f"fp8 attention at {shape}")
    seconds = device_seconds(torch, [lambda _: ours(), lambda _: attention(*inputs)], 1, **_TIMING)
    return _row(shape, "e4m3, forward", seconds[0], seconds[1], error)


def _table(torch: Any, name: str, rival: str, measure: Callable[..., Row], cases: Sequence[tuple[Any, ...]]) -> Table:
    lines = [or_skipped(torch, (), f"{name}, {case}", partial(measure, torch, *case)) for case in cases]
    rows = [line for line in lines if not isinstance(line, Skipped)]
    summary = [Ratios(f"`attention`, {name}", rival, [ratio for _, ratio in rows])] if rows else []
    title = f"{name.capitalize()}, against {rival}, as batch x heads x key heads x length x key size x value size"
    return Table(title, _HEADINGS, [cells for cells, _ in rows], skips_in(lines), summary)


def bench_attention_in_models(torch: Any) -> Iterator[Table | Skipped]:
    if not native_target(torch).has(Feature.MMA_AMPERE):
        yield Skipped((), "attention_in_models", "its rivals need sm_80.")
        return
    yield _table(torch, "few key heads", "cuDNN", _against_cudnn, [(shape,) for shape in GROUPED])
    yield _table(torch, "other head sizes", "cuDNN", _against_cudnn, [(shape,) for shape in HEAD_SIZES])
    masks = [(pattern, form) for pattern in ("10 documents", "15% of blocks") for form in ("a function", "a tensor")]
    yield _table(torch, "masks", "FlexAttention", _against_flex, masks)
    yield _table(torch, "packed batches", "FlashAttention-2", _against_flash, [(10,), (128,)])
    yield _table(torch, "fp8", "our own in 16 bits", _fp8_against_ours, [((*LONG[:4], n, n),) for n in (128, 256)])
