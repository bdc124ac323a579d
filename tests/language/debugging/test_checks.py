import numpy as np
import pytest
from machines import Machine

import tilewright as tw


@tw.kernel(warps=1)
def positive(x):
    value = x[tw.thread_index()]
    tw.check(value > 0, "Element", tw.thread_index(), "is", value, "and 100% {wrong}")


def test_the_simulator_names_the_first_thread_that_fails():
    x = np.ones(32, np.float16)
    with tw.simulate():
        positive(x)
        x[[5, 9]] = -0.5
        with pytest.raises(tw.SimulationError, match=r"(?s)test_checks.py:11.*Element 5 is -0.5 and 100% \{wrong\}"):
            positive(x)


@pytest.mark.gpu
def test_a_gpu_goes_on():
    assert Machine("sm_90", True)(positive, np.zeros(32, np.float16)) is None


@pytest.mark.parametrize("given", [lambda: (tw.zeros(32) > 0,), lambda: (1,), lambda: (True, tw.zeros(32))])
def test_it_takes_scalars(given):
    @tw.kernel
    def checked(x):
        tw.check(*given())

    with pytest.raises(TypeError, match="boolean scalar"), tw.simulate():
        checked(np.ones(1))
