"""The distributed ops on simulated devices."""

import building
import numpy as np
import pytest
import torch
from products import issued, slow
from rank_cases import GRADIENTS, OPS, VARIANTS, Rank
from simulated_ranks import on_devices, small_tiles  # noqa: F401

import tilewright as tw
from tilewright import distributed, ops
from tilewright.errors import DeadlockError, RankError

THROUGH_THE_SWITCH = "all_reduce", "all_gather_matmul", "matmul_all_reduce"


def settings():
    for name in OPS:
        for devices in (2, 3, 4, 8):
            for multicast in (False, True):
                is_usual = (devices, multicast) == ((4, True) if name in THROUGH_THE_SWITCH else (2, False))
                is_usual &= name != "moe"
                is_usual |= (name, devices, multicast) == ("all_reduce", 8, False)
                yield pytest.param(name, devices, multicast, marks=[] if is_usual else [slow])


@pytest.mark.parametrize(("name", "devices", "multicast"), [*settings()])
@pytest.mark.exhaustive
def test_every_op_on_ragged_sizes_and_again(name, devices, multicast):
    run = on_devices(OPS[name], devices, multicast=multicast)
    assert bool(issued(run, "multimem")) == (multicast and devices > 2 and name in THROUGH_THE_SWITCH)


@slow
@pytest.mark.parametrize("target", ["sm_60", "sm_75", "sm_80", "sm_100", "sm_120"])
@pytest.mark.parametrize("case", [*OPS.values(), GRADIENTS["ring striped"]], ids=[*OPS, "ring's gradient"])
def test_other_targets(target, case):
    assert on_devices(case, 3, target).links[0].sent


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in ("collectives", "ring") else [slow]) for n in GRADIENTS]
)
@pytest.mark.parametrize(
    "devices", [pytest.param(1, marks=slow), 2, pytest.param(4, marks=slow), pytest.param(8, marks=slow)]
)
@pytest.mark.thinned
def test_gradients(name, devices):
    assert bool(on_devices(GRADIENTS[name], devices).links[0].sent) == (devices > 1)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n == "nothing to send" else [slow]) for n in VARIANTS])
@pytest.mark.parametrize("multicast", [True, pytest.param(False, marks=slow)])
def test_types_and_reductions(name, multicast):
    assert on_devices(VARIANTS[name], 3, multicast=multicast).links[0].sent


@pytest.mark.parametrize("name", ["all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"])
def test_a_fused_product_is_one_launch(monkeypatch, name):
    x, launched = np.ones((16, 16), np.float16), []
    with tw.simulate(devices=2, sms=1) as run:
        run.on_each_device(lambda _: distributed.all_reduce(x))  # which makes their room
        monkeypatch.setattr(
            "tilewright.runtime.variants.simulate_launch", lambda _, code, *__: launched.append(code.program)
        )
        run.on_each_device(lambda _: getattr(distributed, name)(x, x))
    assert len(launched) == 2
    assert launched[0] is launched[1]


@pytest.mark.parametrize(
    ("target", "tokens"), [("sm_90", 6), *(pytest.param(t, 300, marks=slow) for t in ("sm_80", "sm_90"))]
)
def test_experts_on_two_ranks_give_the_bits_of_one(target, tokens):
    generator = torch.Generator().manual_seed(0)
    shapes = (tokens, 72), (4, 80, 72), (4, 72, 40), (tokens, 2)
    x, w_up, w_down, weights = (torch.randn(shape, generator=generator).half() / 4 for shape in shapes)
    given = x, w_up, w_down, torch.randint(-1, 4, (tokens, 2), generator=generator), weights
    with tw.simulate(target, devices=2, sms=3) as run:
        parts = run.on_each_device(lambda rank: distributed.moe(*(each.chunk(2)[rank] for each in given)))
    with tw.simulate(target):
        assert torch.equal(torch.cat(parts), ops.moe(*given))


def test_small_experts_leave_sms_to_multiply_when_half_of_them_fetch():
    x, w_up, w_down = (torch.zeros(shape).half() for shape in ((9, 520), (2, 528, 520), (2, 520, 264)))
    given = x, w_up, w_down, torch.zeros(9, 3).long(), x[:, :3]
    with building.launched() as programs, tw.simulate("sm_90", devices=2, sms=132) as run:
        run.on_each_device(lambda _: distributed.moe(*given, bias_up=w_up[..., 0], interleaved=True))
    assert "dispatch_and_multiply" in [program.name for program in programs]


def test_all_ranks_get_the_same_bits():
    x = Rank(0, 4).data(9000, dtype=torch.bfloat16)
    with tw.simulate(devices=4, sms=1) as run:
        first, *others = run.on_each_device(lambda rank: distributed.all_reduce(x[rank]))
    assert all(torch.equal(first, other) for other in others)


ONES = np.ones((8, 16), np.float16)


@pytest.mark.parametrize(
    "odd_one",
    [
        lambda: distributed.all_reduce(ONES[:4]),
        lambda: distributed.all_reduce(np.ones(2**17, np.float16)),
        lambda: distributed.all_reduce(ONES[:0]),
        lambda: distributed.all_reduce(ONES, "max"),
        lambda: distributed.all_gather(ONES),
    ],
)
def test_ranks_in_different_calls(odd_one):
    with tw.simulate("sm_80", devices=2, sms=1) as run:
        run.on_each_device(lambda _: distributed.all_reduce(ONES))
        with pytest.raises(RankError, match=r"not all in the same call. Rank \d's is all_\w+\(x=\(\d+,"):
            run.on_each_device(lambda rank: odd_one() if rank else distributed.all_reduce(ONES))
        assert run.on_each_device(lambda _: distributed.all_reduce(ONES))[1].tolist() == (2 * ONES).tolist()


def test_a_rank_that_never_arrives_is_named():
    with tw.simulate("sm_80", devices=4) as run, pytest.raises(DeadlockError) as caught:
        run.on_each_device(lambda rank: rank == 2 or distributed.all_reduce(ONES))
    assert "rank 2 has returned" in caught.value._message
    assert "block 0 of rank 3, warps [0]: waiting for rank 2 to start this launch" in caught.value._hint


Q, TWO, FOUR = (np.ones((1, heads, 8, 16), np.float16) for heads in (3, 2, 4))


@pytest.mark.parametrize("setting", [{"is_causal": True}, {"scale": 0.5}, {"window": [2, 0]}])
def test_ulysses_with_other_settings_on_one_rank(setting):
    with tw.simulate("sm_80", devices=2, sms=1) as run, pytest.raises(RankError, match=r"same call.*is_causal="):
        run.on_each_device(lambda rank: distributed.ulysses_attention(TWO, TWO, TWO, **(setting if rank else {})))


def test_ranks_allocate_alike():
    with tw.simulate("sm_80", devices=2) as run:
        made = run.on_each_device(lambda _: distributed.zeros((np.int64(2), 4), tw.float32).local)
        assert made[1].tolist() == [[0] * 4] * 2
        with pytest.raises(RankError, match=r"Rank 1 allocates \(4, 2\) float32 .* rank 0 \(2, 4\) float32"):
            run.on_each_device(lambda rank: distributed.zeros((4, 2) if rank else (2, 4), tw.float32))


def test_room_of_more_than_two_gibibytes(monkeypatch):
    """Nothing is launched, so the memory is never touched."""
    x, launches = np.empty(2**29, np.float16), []
    monkeypatch.setattr("tilewright.runtime.variants.simulate_launch", lambda *given: launches.append(given[3]))
    with tw.simulate("sm_80", devices=2, check=False) as run:
        run.on_each_device(lambda rank: rank or distributed.all_reduce(x))
    (shares,) = (each for each in launches[-1][2:] if each.peers)
    assert shares.shape == (2, 1, 2**29)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: distributed.all_reduce(ONES, "mean"), ValueError, "op is 'sum', 'min' or 'max', not 'mean'"),
        (lambda: distributed.all_reduce(ONES.astype(np.int8)), TypeError, "all_reduce takes .* not int8"),
        (lambda: distributed.all_reduce([1.0]), TypeError, "must be a torch tensor or a NumPy array"),
        (lambda: distributed.all_reduce(distributed.zeros(4, tw.float32)), TypeError, "has a copy on each rank"),
        (lambda: distributed.all_reduce(ONES, group=3), TypeError, "group is a process group"),
        (lambda: distributed.all_gather(ONES, 2), ValueError, r"Shape \(8, 16\) has no axis 2"),
        (lambda: distributed.all_gather(ONES, None), TypeError, "An axis is an int, not None"),
        (lambda: distributed.all_gather(ONES, torch.tensor(0.5)), TypeError, "An axis is an int, not tensor"),
        (lambda: distributed.reduce_scatter(ONES[:3]), ValueError, r"cannot cut axis 0 of shape \(3, 16\)"),
        (lambda: distributed.matmul_reduce_scatter(ONES[:3], ONES.T), ValueError, "cannot cut the 3 rows"),
        (lambda: distributed.matmul_all_reduce(ONES, ONES), ValueError, r"not \(8, 16\) by \(8, 16\)"),
        (lambda: distributed.all_gather_matmul(ONES, ONES.T.astype(np.float32)), TypeError, "of one type"),
        (lambda: distributed.ring_attention(Q[0], Q[0], Q[0]), ValueError, r"\[batch, heads, tokens, size\]"),
        (lambda: distributed.ring_attention(Q[:, :, :4], Q, Q, is_causal=True), ValueError, "as many queries as keys"),
        (lambda: distributed.ring_attention(Q, Q, Q, striped=1), TypeError, "striped is True or False"),
        (lambda: distributed.ulysses_attention(Q, Q, Q), ValueError, "cannot cut axis 1"),
        (lambda: distributed.ulysses_attention(Q, None, Q), TypeError, "`k` must be .* not NoneType"),
        (lambda: distributed.ulysses_attention(TWO, FOUR, FOUR), ValueError, "have 2, 4 and 4 heads"),
        (lambda: distributed.ulysses_attention(FOUR, TWO, TWO), ValueError, "(?s)have 4, 2 and 2 heads.*enable_gqa"),
        (lambda: distributed.ulysses_attention(FOUR, TWO, FOUR, enable_gqa=True), ValueError, "4, 2 and 4 heads"),
        (lambda: distributed.zeros((2, -1), tw.float32), ValueError, "none of them negative"),
        (lambda: distributed.zeros(2.5, tw.float32), ValueError, "A shape is whole numbers"),
        (lambda: distributed.zeros(True, tw.float32), ValueError, "A shape is whole numbers"),
        (lambda: distributed.signals(-1), ValueError, "slots is a whole number"),
        (lambda: distributed.set_time_limit(0), ValueError, "above 0"),
        (lambda: distributed.set_time_limit(True), ValueError, "seconds, not True"),
    ],
)
def test_refusals(call, kind, message):
    with tw.simulate("sm_80", devices=2) as run, pytest.raises(kind, match=message) as caught:
        run.on_each_device(lambda _: call())
    assert isinstance(caught.value, tw.Error)


def test_with_no_ranks_the_error_says_how_to_get_some():
    with pytest.raises(tw.Error, match=r"(?s)torchrun.*on_each_device"):
        distributed.all_reduce(ONES)


def test_a_maximum_has_no_gradient():
    def work(_):
        distributed.all_reduce(torch.ones(4, requires_grad=True), "max").sum().backward()

    with tw.simulate("sm_80", devices=2) as run, pytest.raises(tw.Error, match="no gradient with op='max'"):
        run.on_each_device(work)
