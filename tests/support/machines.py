"""Runs one test on NumPy arrays in the simulator, and on copies of them on the GPU."""

import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

import tilewright as tw
from tilewright.cuda import driver
from tilewright.dtypes import as_dtype
from tilewright.targets import Feature, as_target, nearest_target


@cache
def has_gpu():
    try:
        return driver.device_count() > 0
    except tw.Error:
        return False


def _owner(array):
    while isinstance(getattr(array, "base", None), np.ndarray) or hasattr(getattr(array, "base", None), "base"):
        array = array.base
    return array


def _bytes_of(array):
    return array.ravel(order="K").view(np.uint8)


@dataclass(frozen=True)
class Machine:
    target: str
    is_gpu: bool

    @contextmanager
    def chosen(self, **simulation):
        """Inside, kernels run on this machine. Gives the simulation, if it is one."""
        if not self.is_gpu:
            with tw.simulate(self.target, **simulation) as run:
                yield run
            return
        device, target = driver.device(0), as_target(self.target)
        if not nearest_target(device.capability).has(target.features & ~Feature.MMA_F8F6F4):
            pytest.skip(f"{device.name} lacks instructions of {self.target}")
        with tw.target(target), warnings.catch_warnings():
            if target is not nearest_target(device.capability):
                warnings.filterwarnings("ignore", "(?s).* spills ")  # the tests of builds judge it for its own GPU
            yield None

    def __call__(self, function, /, *args, **kwargs):
        """Calls a kernel or an op. Arrays keep their strides and offsets, and writes to them come back."""
        if not self.is_gpu:
            with tw.simulate(self.target):
                return function(*args, **kwargs)
        import torch

        storages = {}

        def upload(array):
            if type(array) is tuple:
                return tuple(map(upload, array))
            if not isinstance(array, np.ndarray):
                return array
            owner, dtype = _owner(array), getattr(torch, as_dtype(array.dtype).name)
            if not array.size:
                return torch.empty(array.shape, dtype=dtype, device="cuda")
            if id(owner) not in storages:
                storages[id(owner)] = owner, torch.from_numpy(_bytes_of(owner).copy()).cuda()
            strides = [stride // array.itemsize for stride in array.strides]
            offset = (array.ctypes.data - owner.ctypes.data) // array.itemsize
            return storages[id(owner)][1].view(dtype).as_strided(array.shape, strides, offset)

        with self.chosen():
            result = function(*map(upload, args), **{name: upload(value) for name, value in kwargs.items()})
        for owner, storage in storages.values():
            _bytes_of(owner)[:] = storage.cpu().numpy()
        return _downloaded(result)


def _downloaded(result):
    import torch

    if result is None or isinstance(result, tuple):
        return result and tuple(map(_downloaded, result))
    flat = torch.empty(result.numel(), dtype=result.dtype, device=result.device)
    flat.view(result.shape).copy_(result)
    return flat.view(torch.uint8).cpu().numpy().view(as_dtype(result.dtype).numpy).reshape(result.shape)


def on(*targets):
    """Gives a test `machine`, once for each target in the simulator and once for each on the GPU."""
    machines = [pytest.param(Machine(target, False), id=f"simulated-{target}") for target in targets]
    machines += [pytest.param(Machine(target, True), id=f"gpu-{target}", marks=pytest.mark.gpu) for target in targets]
    return pytest.mark.parametrize("machine", machines)


def sampled(*targets, quick=(), only_simulated=()):
    """As `on`, but simulated by default only on the `quick` targets: each new kernel takes seconds to trace."""
    machines = []
    for each in on(*targets, *only_simulated).args[1]:
        (machine,) = each.values
        if not machine.is_gpu:
            marks = [] if machine.target in quick else [pytest.mark.exhaustive]
            machines.append(pytest.param(machine, id=each.id, marks=marks))
        elif machine.target in targets:
            machines.append(each)
    return pytest.mark.parametrize("machine", machines)


def random(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def poisoned(shape, dtype=np.float32):
    return np.full(shape, np.nan, dtype)


def relative_error(result, exact):
    return np.linalg.norm(np.asarray(result, np.float64) - exact) / np.linalg.norm(exact)
