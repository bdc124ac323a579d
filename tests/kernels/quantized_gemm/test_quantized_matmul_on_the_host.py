"""What a server's changing number of tokens costs the host, against a stand-in driver."""

import random
import time
from unittest import mock

import numpy as np
import pytest
from foreign import CUDA, Foreign

from tilewright import ops
from tilewright.cuda.driver import Device
from tilewright.runtime.places import Rehearsal, choosing
from tilewright.runtime.replays import Replays


def empty(*shape, dtype=np.float16):
    return np.empty(shape, dtype)


def test_new_numbers_of_rows_are_seldom_planned():
    sizes = random.Random(0).sample(range(2, 2000), 150)
    with (
        mock.patch.object(Replays, "run_recorded", autospec=True, side_effect=Replays.run_recorded) as recordings,
        choosing(Rehearsal(Device(0, "", 80, 108, 2**17, None))),
    ):
        packed = ops.pack_weights(empty(4096, 1024, dtype=np.uint8), empty(4096, 8), check=False)
        for number, size in enumerate(sizes):
            if number == 100:
                recordings.reset_mock()
            ops.quantized_matmul(empty(size, 1024), packed)
    assert recordings.call_count <= 3


@pytest.mark.exhaustive
def test_a_stand_in_serves_until_another_process_has_built_the_tile(install, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_BUILD_JOBS", "1")
    gpus, warps = install(capability=(8, 6)), []
    packed = ops.pack_weights(
        *(Foreign(x, CUDA) for x in (empty(5120, 2048, dtype=np.uint8), empty(5120, 16))), check=False
    )
    gpus.on_launch = lambda config: warps.append(config.blockDimX // 32)

    def warps_for(rows):
        warps.clear()
        ops.quantized_matmul(Foreign(empty(rows, 2048), CUDA), packed)
        return set(warps)

    assert (warps_for(2), warps_for(1024)) == ({4}, {4})
    rows, deadline = 1000, time.time() + 120
    while warps_for(rows := 2001 - rows) == {4} and time.time() < deadline:
        time.sleep(0.1)
    assert 8 in warps_for(1024)
