"""The example and the benchmarks of `accelerate`, on tiny models, and the kernels that a first step has built."""

import re
import runpy

import pytest
import torch
from attentions import QUIET
from places import ROOT

transformers = pytest.importorskip("transformers")

from accelerated import FAMILIES, SIZES, batch, pair, simulated, stock_model  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402
from torch.overrides import TorchFunctionMode  # noqa: E402

from tilewright.cuda import driver  # noqa: E402
from tilewright.models import batches  # noqa: E402
from tilewright.models.acceleration.benchmarks import contenders, curves, lengths, steps  # noqa: E402
from tilewright.models.acceleration.first_step import builds_of_a_step  # noqa: E402
from tilewright.runtime.places import Rehearsal, choosing  # noqa: E402

pytestmark = [QUIET, pytest.mark.exhaustive]
HOPPER = driver.Device(0, "Pretended GPU", 90, 132, 227 * 1024, None)


def test_the_example_learns_a_text_and_saves_a_stock_checkpoint(tmp_path, capsys):
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate("?abcdef")}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "tiny")
    stock_model(initializer_range=0.05).save_pretrained(tmp_path / "tiny")
    (tmp_path / "text").write_text("c d e f " * 8, "utf-8-sig")
    main = runpy.run_path(str(ROOT / "examples" / "fine_tune.py"))["main"]
    options = [f"--model={tmp_path / 'tiny'}", f"--text={tmp_path / 'text'}", f"--output={tmp_path / 'tuned'}"]
    main([*options, "--steps=3", "--batch=1", "--length=8", "--learning-rate=0.01"])
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    tuned, tokens = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned"), torch.tensor([[3, 4, 5, 6]])
    assert last < first and tuned(tokens, labels=tokens).loss < first
    with pytest.raises(SystemExit):
        main(options)
    assert "is not an empty folder" in capsys.readouterr().err


@pytest.mark.parametrize("family", FAMILIES)
def test_the_first_step_of_each_family_can_be_planned(family, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    ahead = builds_of_a_step(pair(family, fp8=True)[0].bfloat16(), batch(), HOPPER)
    names = {build.func.__self__.__name__ for build in ahead.values()}
    assert {"attention_backward", "rotate", "norm_backward", "gemm"} <= names
    assert ("route_gradient" in names) == ("num_experts_per_tok" in FAMILIES[family])


@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_padded", [False, True])
def test_the_kernels_that_are_built_ahead_are_those_of_the_step(weights, is_padded, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_attention_heads": 4, "vocab_size": 512}
    model, inputs = pair(**sizes, num_key_value_heads=2)[0].to(weights), batch(2, 200)
    if is_padded:
        inputs["attention_mask"] = (torch.arange(200) < torch.tensor([[200], [150]])).long()
    with torch.autocast("cpu", torch.bfloat16, enabled=weights == torch.float32):
        ahead = builds_of_a_step(model, inputs, HOPPER)
        with choosing(step := Rehearsal(HOPPER, is_for_all_sizes=False)):
            loss = model(**inputs).loss
    loss.backward()
    missed = [build.func.__self__.__name__ for path, build in step.builds.items() if path not in ahead]
    assert ahead.keys() <= step.builds.keys() and len(ahead) > 20
    assert set(missed) <= ({"norm_backward"} if weights == torch.float32 else set())


def test_other_lengths_need_no_long_build_that_the_first_step_has_not_started(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_attention_heads": 32}
    model = pair(**sizes, num_key_value_heads=8)[0].bfloat16()
    first, *others = (builds_of_a_step(model, batch(4, length), HOPPER) for length in (3714, 421, 644, 1833))
    later = {build.func.__self__.__name__ for each in others for path, build in each.items() if path not in first}
    assert not later & {"attention_forward", "attention_backward", "stand_in"}


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return function(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))


@pytest.fixture
def on_a_simulated_gpu(monkeypatch):
    for name in ("synchronize", "reset_peak_memory_stats", "current_device", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, int)
    monkeypatch.setattr(driver, "device", lambda _: HOPPER)
    monkeypatch.setattr(contenders, "build_kernels", lambda *_: None)
    monkeypatch.setattr(contenders, "has_liger", bool)
    with OnTheCpu(), simulated():
        yield SIZES | {"model_type": "llama", "initializer_range": 0.05}


def test_the_benchmark_of_a_step(on_a_simulated_gpu, monkeypatch):
    monkeypatch.setitem(steps.SHAPES, "Llama-3.2-1B", on_a_simulated_gpu)
    monkeypatch.setattr(batches, "LENGTH", 16)
    monkeypatch.setattr(steps, "_ROUNDS", 1)
    skipped, table = steps.bench_batches(torch)
    assert "pip install liger-kernel" in str(skipped)
    assert [row[1] for row in table.rows] == [contenders.OURS, contenders.STOCK] * 2
    assert all(0 < float(row[-1]) < 0.05 for row in table.rows[::2])


def test_the_benchmark_of_random_lengths(on_a_simulated_gpu):
    stock, runs = contenders.stock_model(torch, on_a_simulated_gpu, torch.bfloat16), []
    for name in (contenders.OURS, contenders.STOCK):
        torch.manual_seed(0)
        runs.append(lengths.train(torch, name, stock, [9, 16]))
    assert runs[0]["losses"] == pytest.approx(runs[1]["losses"], rel=0.01) and len(runs[0]["seconds"]) == 2


def test_the_benchmark_of_loss_curves(on_a_simulated_gpu, monkeypatch):
    small = on_a_simulated_gpu | {"vocab_size": 256}
    for name, value in {"SMALL_LLAMA": small, "STEPS": 3, "ROWS": 2, "LENGTH": 16, "_RATE": 0.01}.items():
        monkeypatch.setattr(curves, name, value)
    (table,) = curves.bench_curves(torch)
    assert len(table.rows) == 4
    assert all(float(last) < float(first) and float(gap[:-1]) < 1 for _, first, last, _, gap in table.rows)
