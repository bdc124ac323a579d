"""A size or number never seen is not planned again, and is launched as if it had been."""

import ctypes
import gc
import random
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from foreign import CUDA, Foreign

import tilewright as tw
from tilewright import distributed, ops
from tilewright.cuda.driver import Device
from tilewright.distributed.groups import Group
from tilewright.errors import InvalidTypeError
from tilewright.runtime import variants
from tilewright.runtime.places import Rehearsal, choosing
from tilewright.runtime.planning.running import forget_plans_with, run_planned
from tilewright.runtime.replays import Replays


def half(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype)


def learnt(*shape, **options):
    return half(*shape, **options).requires_grad_()


def backward(result):
    result.backward(torch.empty_like(result))


def decoding(n):
    return ops.attention(half(1, 4, 1, 64), half(1, 2, n, 64), half(1, 2, n, 64), enable_gqa=True, scale=1 / n)


def training(n):
    q, k = learnt(1, n, 2, 64).transpose(1, 2), half(1, 2, n, 64)
    backward(ops.attention(q, k, k, dropout_p=1 / (n + 1), is_causal=True, window=(n // 2, 0)))


def scaled(n):
    a, b = (half(rows, 256, dtype=torch.float8_e4m3fn) for rows in (n, 128))
    ops.scaled_matmul(a, b.T, half(n, 1, dtype=torch.float32), 1 / n, out_dtype="float16")


CALLS = {
    "matmul": lambda n: ops.matmul(half(2, n, 256), half(128, 256).T, bias=half(128), activation="relu"),
    "matmul to out": lambda n: ops.matmul(half(n, 64), half(64, 64), out=half(n, 64)),
    "syrk": lambda n: ops.syrk(half(64, 8 * n), alpha=1 / n),
    "scaled_matmul": scaled,
    "quantize": lambda n: ops.quantize(half(n, 256)),
    "decoding": decoding,
    "attention": training,
    "rms_norm": lambda n: backward(ops.rms_norm(learnt(n, 64), 64, learnt(64), eps=1 / n)),
    "layer_norm": lambda n: ops.layer_norm(half(2, n, 64), 64, half(64), residual=half(2, n, 64), dropout_p=1 / n),
    "softmax": lambda n: ops.softmax(half(n, 100), -1),
    "rotary": lambda n: ops.rotary(half(1, 2, n, 64), half(n, 32), half(n, 32)),
    "paged_attention": lambda n: ops.paged_attention(
        half(n, 8, 64), *[half(n, 16, 2, 64)] * 2, half(n, 20 + n).int(), half(n).int(), scale=1 / n
    ),
    "gated_delta_rule": lambda n: ops.gated_delta_rule(*[half(1, 2, n, 32)] * 3, *[half(1, 2, n)] * 2),
    "linear_attention": lambda n: ops.linear_attention(*[half(1, 2, n, 32)] * 3),
    "fft_conv": lambda n: ops.fft_conv(half(n, 2, 64), half(2, 64)),
    "sample": lambda n: ops.sample(half(n, 1000), temperature=1 / n, top_k=n, top_p=1 - 1 / n),
}


@pytest.fixture
def recordings():
    with mock.patch.object(Replays, "run_recorded", autospec=True, side_effect=Replays.run_recorded) as spy:
        yield spy


@pytest.mark.parametrize("name", CALLS)
def test_new_sizes_and_numbers_are_seldom_planned(name, recordings):
    sizes = random.Random(0).sample(range(2, 2000), 150)
    with choosing(Rehearsal(Device(0, "", 80, 108, 2**17, None))):
        for size in sizes[:100]:
            CALLS[name](size)
        recordings.reset_mock()
        for size in sizes[100:]:
            CALLS[name](size)
    assert recordings.call_count <= 3


@pytest.mark.thinned
@pytest.mark.parametrize("name", CALLS)
def test_a_replayed_plan_launches_what_a_new_one_would(name):
    def note(run, code, names, arguments, grid):
        tensors = [(x.shape, x.strides, x.address % 16) if hasattr(x, "address") else x for x in arguments]
        launches.append((code.program, grid, [repr(x) for x in tensors]))

    sizes, launches = [40, 48, 1, 41, 136, 129, 8, 520, 47], []
    with mock.patch.object(variants, "simulate_launch", note):
        with tw.simulate("sm_80"):
            for size in sizes:
                CALLS[name](size)
        replayed, launches = launches, []
        for size in sizes:
            with tw.simulate("sm_80"):
                CALLS[name](size)
    assert replayed == launches


def test_a_replayed_plan_still_refuses_bad_sizes():
    with tw.simulate("sm_80"):
        for n in (8, 16):
            assert (ops.matmul(np.ones((n, n), np.float16), np.ones((n, 8), np.float16)) == n).all()
        with pytest.raises(tw.Error, match="`a` has 24 columns and `b` has 32 rows"):
            ops.matmul(np.ones((24, 24), np.float16), np.ones((32, 8), np.float16))


def test_constants_that_are_equal_but_of_other_types_keep_their_places(install, monkeypatch):
    monkeypatch.setattr("tilewright.runtime.planning.running._plans", {})
    install()
    seen = []

    def planner(plan, given, flag, scale):
        if type(flag) is int:
            raise InvalidTypeError("flag is no int.")
        seen.append(float(scale))

    with pytest.raises(tw.Error, match="no int"):
        run_planned("op", planner, {"x": Foreign(np.empty(2), CUDA)}, 1, 0.25)
    for size, flag in enumerate((True, 1.0, np.float64(1), True)):
        run_planned("op", planner, {"x": Foreign(np.empty((2,) * (size + 1)), CUDA)}, flag, 0.25)
    assert seen == [0.25] * 4


def test_the_plans_with_one_constant_are_forgotten_and_no_others(install, monkeypatch):
    monkeypatch.setattr("tilewright.runtime.planning.running._plans", {})
    install()
    groups, planned, x = [Group(rank, 2, 1) for rank in range(2)], [], Foreign(np.empty(2), CUDA)

    def planner(plan, given, group, scale):
        planned.append(group.rank)

    for _ in range(2):
        for rank in range(2):
            run_planned("op", planner, {"x": x}, groups[rank], 2)
        forget_plans_with(groups[0])
    assert planned == [0, 1, 0]
    first = weakref.ref(groups.pop(0))
    gc.collect()
    assert first() is None


def test_a_timeline_has_an_op_that_has_run_before():
    x = np.ones((4, 64), np.float16)
    with tw.simulate("sm_80"):
        ops.softmax(x, -1)
        for _ in range(2):
            with tw.profile() as timeline:
                ops.softmax(x, -1)
            assert len(timeline.kernels) == 1


def test_ranks_that_disagree_in_a_replayed_call_are_told_which():
    def calls(rank):
        for reduction in ("sum", "max"):
            distributed.all_reduce(x, reduction)
        distributed.all_gather(x)
        distributed.all_reduce(x, "max" if rank else "sum")

    x = np.ones(8, np.float32)
    with tw.simulate("sm_80", devices=2, sms=1) as run, pytest.raises(tw.Error, match="'s is all_reduce"):
        run.on_each_device(calls)


@tw.kernel(warps=1)
def scaled_copy(x, out, count, factor):
    if tw.block_index() < count:
        out[tw.block_index() % (x.shape[0] * x.shape[0])] = x[0] * factor


def test_a_users_kernel_takes_new_sizes_numbers_and_grids_as_they_come(install, recordings):
    gpus, seen = install(), []

    def note(config):
        pointers = (ctypes.c_void_p * 6).from_address(gpus.parameters)
        kinds = ctypes.c_uint64, ctypes.c_int32, ctypes.c_uint64, ctypes.c_int32, ctypes.c_int32, ctypes.c_float
        seen.append((config.gridDimX, *(kind.from_address(at).value for kind, at in zip(kinds, pointers, strict=True))))

    def arrays(n):
        return [Foreign(np.empty(n, np.float32), CUDA) for _ in range(2)]

    gpus.on_launch = note
    for n in range(4, 200, 4):
        x, out = arrays(n)
        scaled_copy(x, out, -n, n / 2 if n != 8 else 1e300, grid=n)
        assert seen[-1] == (n, x.array.ctypes.data, n, out.array.ctypes.data, n, -n, n / 2 if n != 8 else np.inf)
    assert recordings.call_count == 2
    scaled_copy(*arrays(4), 1, 1.0, grid=0)
    assert len(seen) == 49
    with pytest.raises(tw.Error, match="comes to 4,294,967,296, which int32 cannot hold"):
        scaled_copy(*arrays(2**16), 1, 1.0, grid=1)


@pytest.mark.gpu
def test_a_call_that_differs_from_the_last_in_any_way_is_read_anew():
    whole, w = torch.randn(4 * 24 * 64 + 8, device="cuda").half(), torch.randn(64, 32, device="cuda").half()
    x = whole[: 4 * 24 * 64].view(4, 24, 64)
    for _ in range(2):
        for a in (x[0], x[0, :7], x, x[0, 0], whole[1:65].view(1, 64), x[0, :0], x[:, 0], x[0].bfloat16()):
            b = w.to(a.dtype)
            torch.testing.assert_close(ops.matmul(a, b), (a.float() @ b.float()).to(a.dtype), atol=2e-2, rtol=2e-2)
        freed = x[0].clone()
        freed.untyped_storage().resize_(0)
        for a, message in ((x[0]._neg_view(), "negated"), (freed, "no memory"), (x[0].to_sparse(), "sparse")):
            with pytest.raises(tw.Error, match=message):
                ops.matmul(a, w)
