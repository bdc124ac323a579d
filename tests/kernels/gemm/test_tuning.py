"""`tilewright tune`: what it times, its fit, and the file that it leaves."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app, tune
from tilewright.cuda import driver
from tilewright.errors import FileError
from tilewright.kernels.gemm import tunings
from tilewright.kernels.gemm.benchmark import random_shapes
from tilewright.kernels.gemm.configs import configs_for
from tilewright.kernels.gemm.costs import Gpu, Model
from tilewright.kernels.gemm.timings import estimates_for, shapes_for, worth_timing
from tilewright.targets import as_target

AMPERE, HOPPER = as_target("sm_80"), as_target("sm_90")
DEVICE = driver.Device(0, "NVIDIA A100/PCIe", 80, 108, 2**17, None, memory_rate=1.5e6)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CONFIG_DIR", str(tmp_path / "settings"))
    return tmp_path / "settings"


def model_with(tuning, target=AMPERE):
    configs = configs_for(target, tw.bfloat16)
    return Model(Gpu(target, DEVICE.sms, DEVICE.memory_rate, tuning), configs, configs, tw.bfloat16, tw.bfloat16)


def test_the_command_learns_the_gpu_behind_its_timings(monkeypatch, folder):
    built_in = tunings.built_in()
    truth = model_with(replace(built_in, constants=built_in.constants._replace(multiplying_rate=0.6, memory_rate=0.6)))

    def measure(_, model, shapes, track):
        chosen = worth_timing(model, shapes)
        return [each._replace(microseconds=estimates_for(truth, each.shape)[each.option]) for each in chosen]

    monkeypatch.setattr(driver, "device", lambda _: DEVICE)
    monkeypatch.setattr(tune, "torch_with_gpu", lambda: SimpleNamespace(cuda=SimpleNamespace(current_device=int)))
    monkeypatch.setattr(tune, "with_cluster_shares", lambda _, __, tuning: tuning)
    monkeypatch.setattr(tune, "measure", measure)
    result = CliRunner().invoke(app, ["tune", "--shapes", "30"], catch_exceptions=False)
    assert [path.name for path in folder.iterdir()] == ["nvidia-a100-pcie-108-sms.json"]
    assert str(tunings.path_for(DEVICE)) in result.output
    tuned = model_with(tunings.tuning_for(DEVICE, AMPERE))
    for shape in ((4096, 4096, 4096), (8, 8192, 8192)):
        assert estimates_for(tuned, shape).min() == pytest.approx(estimates_for(truth, shape).min(), rel=0.1)
        assert estimates_for(model_with(built_in), shape).min() < 0.8 * estimates_for(truth, shape).min()
    assert tunings.tuning_for(DEVICE, as_target("sm_75")) is built_in
    assert tunings.tuning_for(replace(DEVICE, sms=54), AMPERE) is built_in


def test_it_times_every_configuration_and_none_of_the_benchmarks_shapes():
    model = model_with(tunings.built_in(), HOPPER)
    chosen = worth_timing(model, shapes := shapes_for(model, 100))
    assert {model.options[each.option].config for each in chosen} == set(model.configs)
    assert len(shapes) == 100
    assert not set(shapes) & set(random_shapes())


def test_the_built_in_file_is_as_the_command_writes_it():
    assert tunings.built_in().text() == tunings.BUILT_IN.read_text()
    assert set(tunings.built_in().factors) == {each.name(tw.float16) for each in configs_for(HOPPER, tw.float16)}


def changed(**fields):
    return json.dumps(json.loads(tunings.BUILT_IN.read_text()) | fields)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (changed()[:50], "line 1"),
        ("[]", "list indices"),
        (changed(format=2), "its format is 2"),
        (changed(constants={}), "it lacks 'multiplying_rate'"),
        (changed(factors={"tile": [1, 1]}), "Expected 6"),
        (changed(factors={"tile": [1, 1, 1, 1, 1, float("nan")]}), "nan is not a positive number"),
    ],
    ids=range(6),
)
def test_a_damaged_file_is_an_error(folder, text, reason):
    folder.mkdir()
    tunings.path_for(DEVICE).write_text(text)
    with pytest.raises(FileError, match=f"(?s)108-sms.json cannot be used.*{reason}.*tilewright tune"):
        tunings.tuning_for(DEVICE, AMPERE)


def test_the_folder_is_the_users_settings_and_a_failed_write_says_so(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CONFIG_DIR")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert tunings.path_for(DEVICE).parent == tmp_path / "tilewright"
    (tmp_path / "tilewright").write_text("not a folder")
    assert tunings.tuning_for(DEVICE, AMPERE) is tunings.built_in()
    with pytest.raises(FileError, match="TILEWRIGHT_CONFIG_DIR"):
        tunings.write(tunings.path_for(DEVICE), tunings.built_in())


def test_the_memorys_rate_comes_from_its_clock_and_bus(install):
    install()
    assert driver.device(0).memory_rate == 64_000
