"""`linear_cross_entropy` against whole logits in float64."""

from math import log

import numpy as np
import pytest
import torch
from layers import assert_equal, assert_near, exact_passes, passes_on, random, unaligned
from machines import on
from products import slow

import tilewright as tw
from tilewright import ops
from tilewright.kernels.cross_entropy import configs
from tilewright.kernels.cross_entropy.reference import exact_loss

TOLERANCES = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 2e-6}
EVERY_TERM = {"softcap": 4.0, "z_loss": 0.01, "label_smoothing": 0.1}


def batch(tokens=24, hidden=40, vocabulary=210, dtype=torch.bfloat16):
    labels = torch.randint(vocabulary, (tokens,), generator=torch.Generator().manual_seed(0))
    labels[:1], labels[1:2], labels[2::5] = vocabulary - 1, 0, -100
    return random(tokens, hidden, dtype=dtype), random(vocabulary, hidden, dtype=dtype, scale=0.3, seed=1), labels


def check(machine, *tensors, **settings):
    found = passes_on(machine, ops.linear_cross_entropy, *tensors, **settings)
    expected = exact_passes(exact_loss, *tensors, **settings)
    assert [each.dtype for each in found] == [torch.float32, tensors[0].dtype, tensors[0].dtype]
    assert_near(found[:1], expected[:1], 1e-6)
    assert_near(found[1:], expected[1:], TOLERANCES[tensors[0].dtype])
    return found, expected


@on("sm_90")
def test_the_mean_and_its_gradients(machine):
    check(machine, *batch())


@on("sm_80")
def test_each_tokens_loss_with_every_term_in_float16(machine):
    check(machine, *batch(dtype=torch.float16), reduction="none", **EVERY_TERM)


@slow
@pytest.mark.filterwarnings("ignore:(?s).*has no ")
@on("sm_61", "sm_70", "sm_75", "sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_every_target_and_type(machine, dtype):
    check(machine, *batch(140, 72, 401, dtype))


@slow
@on("sm_90")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("settings", [*({name: value} for name, value in EVERY_TERM.items()), EVERY_TERM], ids=str)
def test_each_term_and_reduction(machine, reduction, settings):
    check(machine, *batch(), reduction=reduction, **settings)


@slow
@on("sm_90")
@pytest.mark.parametrize("shape", [(1, 8, 2), (3, 61, 193), (257, 8, 192), (5, 1100, 9)], ids=str)
def test_sizes_off_the_tiles(machine, shape):
    check(machine, *batch(*shape))


@slow
@on("sm_80", "sm_90")
def test_any_strides_and_leading_axes(machine):
    x, weight, labels = batch()
    check(machine, unaligned(x), unaligned(weight), labels.int())
    check(machine, x.T.contiguous().T, weight.T.contiguous().T, labels.repeat_interleave(2)[::2])
    check(machine, x.view(2, 12, -1)[:, :-1], weight, labels.view(2, 12)[:, 1:], reduction="none")
    check(machine, x[0], weight, labels[0], reduction="none")


@on("sm_90")
def test_a_label_whose_logit_lies_far_below_the_largest(machine):
    x, weight, labels = batch()
    x[::2] *= 60
    found, expected = check(machine, x, weight, labels)
    assert expected[0] > 100
    assert_near([found[1][1::2]], [expected[1][1::2]], TOLERANCES[x.dtype])


@slow
@on("sm_90")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("logit", [-(60000.0**2), -100.0, 60000.0**2])
def test_equal_logits_of_any_size(machine, dtype, logit):
    x, weight = torch.zeros(3, 8, dtype=dtype), torch.zeros(200, 8, dtype=dtype)
    x[:, 0], weight[:, 0] = abs(logit) ** 0.5, logit / abs(logit) ** 0.5
    given = x, weight, torch.tensor([0, 1, 199])
    loss, _, d_weight = passes_on(machine, ops.linear_cross_entropy, *given)
    assert loss == pytest.approx(log(200))
    assert_near([d_weight], exact_passes(exact_loss, *given)[2:], TOLERANCES[dtype])


@on("sm_90")
def test_no_gradient_is_dropped_as_small_and_a_confident_token_keeps_its_digits(machine):
    x, weight = torch.zeros(2, 8, dtype=torch.bfloat16), torch.zeros(200, 8, dtype=torch.bfloat16)
    x[:, 0], weight[:, 0] = 1, torch.linspace(-25, -70, 200)
    weight[0, 0] = 0
    loss, _, d_weight = passes_on(machine, ops.linear_cross_entropy, x, weight, torch.zeros(2, dtype=torch.int64))
    shares = weight[1:, 0].double().exp()
    d_loss = torch.randn((), generator=torch.Generator().manual_seed(0)).bfloat16().double()
    assert loss == pytest.approx(float(shares.sum()), rel=1e-5, abs=0)
    torch.testing.assert_close(
        d_weight[:, 0] / d_loss.float().view(1), torch.cat([-shares.sum()[None], shares]).float(), rtol=0.01, atol=0
    )


@slow
@on("sm_90")
def test_a_z_loss_that_cancels_the_softmaxs_pull(machine):
    x, weight = torch.zeros(2, 8, dtype=torch.bfloat16), torch.zeros(1, 8, dtype=torch.bfloat16)
    x[:, 0], weight[0, 0] = 1, -4
    check(machine, x, weight, torch.zeros(2, dtype=torch.int64), z_loss=1 / 8)


def test_chunks_cover_the_tokens_and_stay_within_their_memory():
    for tokens in (0, 1, 1792, 1793, 3584, 3585, 16384, 100_001):
        chunks = configs.chunks(tokens, 2048)
        assert [token for start, stop in chunks for token in range(start, stop)] == list(range(tokens))
        assert all(0 < stop - start <= 1792 for start, stop in chunks)


@slow
@on("sm_70", "sm_80", "sm_90", "sm_100")
def test_the_weights_gradient_is_summed_over_chunks_in_float32(machine, monkeypatch):
    """The first and the last chunk cancel. Sums in 16 bits would have lost the one between them."""
    monkeypatch.setattr(configs, "LEAST_CHUNK", 256)
    x, _, labels = batch(256, 8, 16, torch.float16 if machine.target == "sm_70" else torch.bfloat16)
    x = torch.cat([x * 512, x, x * -512])
    found = passes_on(machine, ops.linear_cross_entropy, x, x.new_zeros(16, 8), labels.repeat(3))
    assert_near(found[2:], exact_passes(exact_loss, x, x.new_zeros(16, 8), labels.repeat(3))[2:], 4e-3)


@slow
@on("sm_90")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_several_chunks_and_both_bands(machine, monkeypatch, reduction):
    monkeypatch.setattr(configs, "LEAST_CHUNK", 256)
    found, _ = check(machine, *(given := batch(300, 8, 4 * configs.BAND_UNIT + 5)), reduction=reduction)
    assert_equal(passes_on(machine, ops.linear_cross_entropy, *given, reduction=reduction), found)


@on("sm_90")
@pytest.mark.parametrize("reduction", ["mean", *(pytest.param(each, marks=slow) for each in ("sum", "none"))])
@pytest.mark.parametrize("tokens", [24, 0])
def test_a_batch_with_no_label_is_as_in_torch(machine, reduction, tokens):
    x, weight, labels = batch(tokens)

    def by_torch(x, weight, labels):
        return torch.nn.functional.cross_entropy((x @ weight.T).float(), labels, reduction=reduction)

    found = passes_on(machine, ops.linear_cross_entropy, x, weight, labels.fill_(-100), reduction=reduction)
    assert_equal(
        [each.double() for each in found], [each.double() for each in exact_passes(by_torch, x, weight, labels)]
    )


@slow
@pytest.mark.filterwarnings("ignore:.*spills")  # in the loads of operands that have nothing to load
@on("sm_80", "sm_90")
def test_rows_with_no_elements(machine):
    loss, d_x, d_weight = passes_on(machine, ops.linear_cross_entropy, *batch(hidden=0))
    assert (loss, d_x.shape, d_weight.shape) == (pytest.approx(log(210)), (24, 0), (210, 0))


@slow
@on("sm_90")
def test_the_ignored_label_may_be_a_word(machine):
    x, weight, labels = batch()
    check(machine, x, weight, labels.clamp(min=0), ignore_index=0)


@on("sm_90")
@pytest.mark.parametrize(
    "kind",
    [int, torch.tensor, *(pytest.param(each, marks=slow) for each in (float, lambda n: torch.tensor([n]).int()))],
)
def test_num_items_in_batch_divides_the_sum(machine, kind):
    def loss(x, weight, labels, items=None):
        return ops.linear_cross_entropy(x, weight, labels, num_items_in_batch=kind(77) if items is None else items)

    items = [kind(77)] if torch.is_tensor(kind(77)) else []
    expected = exact_passes(exact_loss, *batch(), num_items_in_batch=77)
    assert_near(passes_on(machine, loss, *batch(), *items), expected, TOLERANCES[torch.bfloat16])


@slow
@on("sm_80")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_gradients_get_their_loss_scale_before_they_are_rounded(machine, reduction):
    def scaled(loss):
        items = {"num_items_in_batch": 2**24} if reduction == "mean" else {}
        return lambda *given: loss(*given, reduction=reduction, **items) * 2.0 ** (24 if items else 12)

    x, weight, labels = batch(dtype=torch.float16)
    given = (x, weight, labels) if reduction == "mean" else (x / 64, weight, labels)
    assert_near(
        passes_on(machine, scaled(ops.linear_cross_entropy), *given), exact_passes(scaled(exact_loss), *given), 5e-4
    )


@pytest.mark.parametrize("label", [210, -1, 2**32 + 1])
def test_the_simulator_names_a_label_out_of_range(label):
    x, weight, labels = batch()
    labels[3] = label
    with tw.simulate("sm_90"), pytest.raises(tw.SimulationError, match=f"Token 3 has label {label}"):
        ops.linear_cross_entropy(x, weight, labels)


@slow
@on("sm_90")
def test_on_a_gpu_a_label_out_of_range_gives_nan(machine, checks_off):
    x, weight, labels = batch()
    labels[3], labels[4] = 210, 2**32 + 1
    losses, d_x, _ = passes_on(machine, ops.linear_cross_entropy, x, weight, labels, reduction="none")
    assert losses.isnan().nonzero().flatten().tolist() == d_x.isnan().any(1).nonzero().flatten().tolist() == [3, 4]


@slow
@on("sm_90")
@pytest.mark.parametrize("settings", [{}, {"softcap": 4.0}], ids=str)
def test_a_nan_in_a_weight_reaches_the_loss(machine, settings):
    x, weight, labels = batch()
    weight[next(word for word in range(210) if word not in labels), 0] = torch.nan
    assert passes_on(machine, ops.linear_cross_entropy, x, weight, labels, **settings)[0].isnan()


@slow
@on("sm_80")
def test_numpy_arrays(machine):
    given = batch(dtype=torch.float16)
    loss = machine(ops.linear_cross_entropy, *(each.numpy() for each in given), ignore_index=np.int64(-100))
    assert loss == pytest.approx(float(exact_loss(*given)), rel=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": torch.zeros(5, dtype=torch.int64)}, "each row of `x` has one label"),
        ({"labels": torch.zeros(24)}, "`labels` is int32 or int64, not float32"),
        ({"labels": [0] * 24}, "`labels`"),
        ({"x": torch.zeros(24, 40)}, "`x` is float32 and `weight` is bfloat16"),
        ({"x": torch.zeros(24, 40).double()}, "`x` is float16, bfloat16 or float32"),
        ({"weight": random(40, 210)}, r"it must be \[out, 40\]"),
        ({"weight": random(0, 40)}, "the vocabulary is empty"),
        ({"reduction": "max"}, "reduction is 'mean', 'sum' or 'none'"),
        ({"ignore_index": 1.5}, "ignore_index must be an integer"),
        ({"label_smoothing": 1.5}, "between 0 and 1"),
        ({"softcap": 0}, "softcap must be finite and positive"),
        ({"z_loss": -1}, "z_loss must be finite and not negative"),
        ({"z_loss": None}, "z_loss must be a real number"),
        ({"num_items_in_batch": 3, "reduction": "none"}, "has no sum"),
        ({"num_items_in_batch": torch.ones(2)}, "has one element"),
        ({"num_items_in_batch": "3"}, "num_items_in_batch"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with tw.simulate("sm_90"), pytest.raises(tw.Error, match=message):
        ops.linear_cross_entropy(**dict(zip(("x", "weight", "labels"), batch(), strict=True)) | changes)
