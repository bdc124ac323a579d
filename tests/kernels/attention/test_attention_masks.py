"""Masks whose hidden tiles are skipped: as tensors, as functions, and classified once for several calls."""

import numpy as np
import pytest
import torch
from attentions import INF, NAN, QUIET, check, integers, normal, operands, surroundings as surroundings
from machines import sampled

import tilewright as tw
from tilewright import ops
from tilewright.kernels.attention import checks

pytestmark = QUIET


def documents(*lengths):
    return torch.repeat_interleave(torch.arange(len(lengths)), torch.tensor(lengths)).int()


def same_document(batch, head, i, j, document):
    return document[i] == document[j]


def striped(batch, head, i, j):
    return ((i // 128 + j // 128 + head + batch) % 2 == 0) | ((i == 5) & (j == 200))


def dense(function, queries, keys, *inputs):
    return function(0, 0, torch.arange(queries)[:, None], torch.arange(keys), *inputs)


@sampled("sm_70", "sm_80", "sm_90", only_simulated=["sm_100"], quick=["sm_90"])
@pytest.mark.exhaustive
def test_documents_as_a_function(machine):
    options = {"mask_function": same_document, "score_inputs": (documents(260, 30, 100),)}
    check(machine, *operands(390, 390, heads=2, key_heads=1), **options, is_causal=True, enable_gqa=True)


@sampled("sm_80", "sm_90")
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_function_of_the_batch_and_head(machine, deterministic):
    q, k, v = operands(300, 400, 128, batch=2, heads=2, key_heads=1)
    options = {"window": (150, 20), "align": "bottom_right", "key_lengths": integers(400, 333), "enable_gqa": True}
    check(machine, q, k, v, mask_function=striped, deterministic=deterministic, **options)


@sampled("sm_75", "sm_80", "sm_90", quick=["sm_80"])
@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.thinned
def test_hidden_whole_and_partial_blocks_of_a_tensor(machine, is_additive):
    mask = dense(striped, 200, 300)
    if is_additive:
        mask = torch.zeros(mask.shape).masked_fill(~mask, -INF)
        mask[130:, 140:200] = torch.randn(70, 60)
    check(machine, *operands(200, 300, 32), mask, mask_gradient=is_additive)


@sampled("sm_90")
@pytest.mark.parametrize("queries", [1, 150])
def test_padding_on_either_side(machine, queries):
    is_token = torch.stack([torch.arange(700) >= 300, torch.arange(700) < 129, torch.zeros(700, dtype=torch.bool)])
    inputs = operands(queries, 700, batch=3, heads=4, key_heads=2)
    check(machine, *inputs, is_token[:, None, None], enable_gqa=True)


@sampled("sm_90")
def test_a_function_in_a_packed_batch(machine):
    offsets = integers(0, 200, 340)
    inputs = (normal(340, 2, 64) for _ in range(3))
    check(machine, *inputs, mask_function=striped, query_offsets=offsets, key_offsets=offsets)


def products(call):
    with tw.simulate("sm_80", check=False) as run:
        out = call()
        out.backward(torch.ones_like(out))
    return sum(count for name, count in run.instructions.items() if name.startswith("mma"))


@pytest.mark.exhaustive
@sampled("sm_90")
@pytest.mark.parametrize(("depth", "width"), [(64, 64), (128, 128), (192, 128)])
def test_padding_with_holes_under_a_causal_mask(machine, depth, width):
    is_token = (torch.arange(400) % 150 != 7) & (torch.arange(400) < 290)
    check(machine, *operands(400, 400, depth, width, heads=1), is_token[None, None, None], is_causal=True)


@pytest.mark.exhaustive
def test_hidden_tiles_are_not_visited_in_either_pass():
    q, k, v = (x.requires_grad_() for x in operands(384, 384, 32))
    document = documents(128, 128, 128)
    whole = products(lambda: ops.attention(q, k, v, torch.ones(384, 384, dtype=torch.bool)))
    assert products(lambda: ops.attention(q, k, v, dense(same_document, 384, 384, document))) * 3 == whole
    assert products(lambda: ops.attention(q, k, v, mask_function=same_document, score_inputs=[document])) * 3 == whole


def test_one_block_mask_serves_several_calls_and_skips_what_is_hidden():
    (q, k, v), mask = operands(130, 256, 32), torch.arange(256) < 128
    k[..., 128:, :] = v[..., 128:, :] = NAN
    with tw.simulate("sm_80"):
        blocks = ops.block_mask(q, k, mask)
        for heads in (1, 2):
            out = ops.attention(q.expand(1, heads, -1, -1), k, v, mask, block_mask=blocks)
            exact = torch.nn.functional.scaled_dot_product_attention(q, k[..., :128, :], v[..., :128, :])
            torch.testing.assert_close(out[:, -1:], exact, atol=2e-3, rtol=2e-3)


@sampled("sm_90")
def test_blocks_that_have_grown(machine, monkeypatch):
    monkeypatch.setattr(checks, "_MOST_LINES", 3)
    monkeypatch.setattr("tilewright.runtime.planning.running._plans", {})
    options = {"mask_function": same_document, "score_inputs": (documents(256, 300, 44),)}
    check(machine, *operands(600, 600), **options, window=(400, 100))


def slanted(scores, batch, head, i, j, document, slope):
    return scores - slope[0] * (i - j)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.exhaustive
def test_masks_sinks_and_learnt_inputs_under_torch_compile(dynamic):
    def model(q, document, slope, sinks):
        how = {
            "mask_function": lambda b, h, i, j, document, _: document[i] == document[j],
            "score_inputs": (document, slope),
        }
        return ops.attention(
            q, q, q, **how, block_mask=ops.block_mask(q, q, **how), score_function=slanted, sinks=sinks
        )

    learnt = [x.requires_grad_() for x in (normal(1, 1, 20, 32), torch.tensor([0.1]), torch.tensor([0.5]))]
    found = []
    with tw.simulate("sm_80"):
        for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=dynamic)):
            out = run(learnt[0], documents(9, 11), *learnt[1:])
            found.append([out, *torch.autograd.grad(out.sum(), learnt)])
    torch.testing.assert_close(*found)


def test_the_lists_of_a_function_grow_as_the_length_does():
    def size(tokens):
        q = torch.empty(4, 16, tokens, 64, dtype=torch.float16, device="meta")
        document = torch.empty(tokens, dtype=torch.int32, device="meta")
        return sum(x.nbytes for x in ops.block_mask(q, q, mask_function=same_document, score_inputs=[document]))

    assert all(size(tokens) < 40 * tokens for tokens in (2**12, 2**15 - 1, 2**17, 2**24))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_function": lambda b, h, i: i > 0}, "mask_function is called with four indices"),
        ({"mask_function": lambda b, h, i, j: i - j}, "must return booleans"),
        ({"block_mask": (1, 2)}, "block_mask is what ops.block_mask gives"),
        ({"block_mask": "made", "attn_mask": None}, "goes with the `attn_mask` or `mask_function`"),
        ({"block_mask": "made", "attn_mask": np.ones((8, 200), bool)}, "not made for scores of shape"),
    ],
)
def test_bad_arguments_are_named(options, message):
    q, k = np.zeros((8, 32), np.float16), np.zeros((200, 32), np.float16)
    with tw.simulate("sm_80"):
        if options.get("block_mask") == "made":
            options = options | {"block_mask": ops.block_mask(q, q, np.ones((8, 8), bool))}
        with pytest.raises(tw.Error, match=message):
            ops.attention(q, k, k, **options)
