"""Based and Hedgehog. Each one's `check` asserts that it agrees with torch in float64."""

import based
import hedgehog
import pytest
import torch
from machines import has_gpu
from products import slow

import tilewright as tw

both = pytest.mark.parametrize("example", [based, hedgehog], ids=["based", "hedgehog"])
SIZES = [(1, 2, 1, 64), (2, 3, 64, 64), (1, 1, 65, 128), (1, 1, 321, 64)]


@pytest.mark.parametrize(
    "example", [pytest.param(each, id=each.__name__, marks=[pytest.mark.gpu] * has_gpu()) for each in (based, hedgehog)]
)
def test_runs_and_checks_itself(example, capsys):
    example.main()
    assert ("times as fast" if has_gpu() else "in the simulator") in capsys.readouterr().out


@slow
@both
@pytest.mark.parametrize(
    ("target", "sizes"),
    [*((target, (2, 1, 193, 64)) for target in ("sm_75", "sm_80", "sm_100")), *(("sm_90", each) for each in SIZES)],
)
def test_in_the_simulator(example, target, sizes):
    torch.manual_seed(0)
    with tw.simulate(target, sms=1):
        error, _ = example.check("cpu", torch.float16, *sizes, width=32 if target == "sm_75" else 64)
    assert error < 5e-4


@pytest.mark.gpu
@both
@pytest.mark.parametrize("sizes", [(1, 2, 1, 64), (20, 16, 193, 64), (1, 3, 3001, 64)])
def test_on_the_gpu(example, sizes):
    torch.manual_seed(0)
    assert example.check("cuda", torch.float16, *sizes, width=32)[0] < 5e-4


@slow
def test_hedgehogs_window_and_features_by_hand():
    """With zeros for queries and maps, a key in the window weighs the gate, and an older one 2 / 32."""
    zeros, v = torch.zeros(1, 1, 200, 64).half(), torch.arange(200.0)[:, None].repeat(1, 1, 1, 64).half()
    maps = torch.zeros(1, 64, 32).half()
    with tw.simulate("sm_80"):
        out = hedgehog.hedgehog(zeros, zeros, v, maps, maps, torch.tensor([0.5]))
    expected = (sum(range(87, 151)) / 2 + sum(range(87)) / 16) / (64 / 2 + 87 / 16)
    assert out[0, 0, [10, 150], 0].tolist() == pytest.approx([5, expected], rel=1e-3)


def test_shapes_that_do_not_fit_are_refused():
    x = torch.zeros(1, 2, 8, 64).half()
    with pytest.raises(ValueError, match="have size 16"):
        based.taylor_attention(x, x, x)
    with pytest.raises(ValueError, match=r"\(1, 64, 32\).*not"):
        hedgehog.hedgehog(x, x, x, *torch.zeros(2, 1, 64, 32).half(), torch.ones(2))
