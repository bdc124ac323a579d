"""`sample`'s arguments, and `sample` as torch's operator and in the command."""

import numpy as np
import pytest
import torch
from attentions import Recording
from machines import on
from rowwise import SLOW, on_machine, randn

import tilewright as tw
from tilewright import ops
from tilewright.harness.subjects import Subject
from tilewright.kernels.sampling import benchmark, conformance
from tilewright.kernels.sampling.formulas import fault_in
from tilewright.kernels.sampling.rivals import by_torch

LOGITS = np.zeros((3, 10), np.float32)


@pytest.mark.parametrize(
    ("logits", "settings", "message"),
    [
        (LOGITS.astype(np.float64), {}, "logits of float16, bfloat16 or float32, not float64"),
        (LOGITS[:, :0], {}, "at least one token"),
        (np.zeros((), np.float32), {}, "at least one token"),
        ([1.0, 2.0], {}, "logits"),
        (LOGITS, {"temperature": -0.1}, "temperature is finite and at least 0, not -0.1"),
        (LOGITS, {"temperature": np.inf}, "temperature is finite"),
        (LOGITS, {"temperature": None}, "temperature must be a number"),
        (LOGITS, {"temperature": "1"}, "temperature"),
        (LOGITS, {"top_k": -1}, "top_k is at least 0"),
        (LOGITS, {"top_k": 2.0}, "top_k must be an int"),
        (LOGITS, {"top_k": True}, "top_k must be an int"),
        (LOGITS, {"top_k": np.ones(3, np.float32)}, "`top_k` must hold integers"),
        (LOGITS, {"top_p": 1.5}, "top_p is from 0 to 1"),
        (LOGITS, {"top_p": np.ones(2)}, r"`top_p` has one value for each row, so shape \(3,\), not \(2,\)"),
        (LOGITS, {"top_p": np.ones(3, bool)}, "`top_p` must hold numbers"),
        (LOGITS, {"min_p": np.nan}, "min_p is from 0 to 1"),
        (LOGITS, {"seeds": 2**64}, "64 bits"),
        (LOGITS, {"positions": 3}, "no seeds"),
        (LOGITS, {"return_valid": 1}, "return_valid is False or True"),
        (LOGITS[:0], {"top_p": -1}, "top_p is from 0 to 1"),
    ],
)
def test_bad_arguments(logits, settings, message):
    with tw.simulate("sm_80"), pytest.raises(tw.Error, match=message):
        ops.sample(logits, **settings)


def test_a_bad_number_is_refused_after_a_good_one():
    with tw.simulate("sm_80"):
        assert ops.sample(LOGITS[:0], top_p=0.5).shape == (0,)
        with pytest.raises(tw.Error, match="top_p is from 0 to 1"):
            ops.sample(LOGITS[:0], top_p=2.0)


@on("sm_80")
def test_it_repeats_under_torchs_seed_and_rows_and_calls_differ(machine):
    def run(logits):
        logits, found = logits.requires_grad_(), []
        for _ in range(2):
            torch.manual_seed(3)
            found += [ops.sample(logits), ops.sample(logits)]
        torch.manual_seed(3)
        ops.sample(logits, temperature=0)
        ops.sample(logits, seeds=1)
        return [*found, ops.sample(logits)]

    first, second, *again, after_others = (x.tolist() for x in on_machine(machine, run, torch.zeros(3, 1000)))
    assert [first, second] == again
    assert after_others == first
    assert len({*first, *second}) == 6


def test_shapes_and_types_with_no_data():
    tokens, valid = ops.sample(torch.empty(2, 3, 9, device="meta"), top_k=4, return_valid=True)
    assert [(x.shape, x.dtype) for x in (tokens, valid)] == [((2, 3), torch.int64), ((2, 3), torch.bool)]


def step(logits, top_k, top_p):
    return [ops.sample(logits * 2, top_k=top_k, top_p=top_p), ops.sample(logits * 2, top_k=top_k, top_p=top_p)]


@SLOW
@on("sm_90")
def test_opcheck(machine):
    def run(*tensors):
        with Recording() as recording:
            step(*tensors, 0.9)
        for operator, arguments, _ in recording.ours:
            torch.library.opcheck(operator, tuple(arguments))
        return [torch.tensor(len(recording.ours))]

    assert on_machine(machine, run, randn(2, 200), torch.tensor([9, 0])) == [2]


@on("sm_80")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=SLOW)])
def test_compiled_with_any_batch(machine, backend):
    def seeded(function):
        def run(logits):
            torch.manual_seed(0)
            return function(logits)

        return run

    def twice(logits):
        return [ops.sample(logits), ops.sample(logits)]

    torch.compiler.reset()
    compiled = torch.compile(twice, fullgraph=True, dynamic=True, backend=backend)
    for rows, stance in [(2, "default"), (3, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance), torch._inductor.config.patch(fallback_random=True):
            found = on_machine(machine, seeded(compiled), randn(rows, 1000))
        torch.testing.assert_close(found, on_machine(machine, seeded(twice), randn(rows, 1000)))
        assert not torch.equal(*found)


@SLOW
def test_compiled_with_settings_that_change():
    def draw(logits, temperature, top_k, top_p, position):
        return ops.sample(logits, temperature=temperature, top_k=top_k, top_p=top_p, seeds=9, positions=position)

    torch.compiler.reset()
    compiled, logits = torch.compile(draw, fullgraph=True, backend="aot_eager"), randn(2, 200)
    with tw.simulate("sm_80"):
        for i, settings in enumerate([(0.5, 9, 0.9, 0), (0.7, 20, 0.8, 1), (1.5, 30, 0.7, 2), (0.0, 7, 0.6, 3)]):
            with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
                assert torch.equal(compiled(logits, *settings), draw(logits, *settings))


@pytest.mark.gpu
def test_a_graph_draws_afresh_and_reads_its_settings_at_each_replay():
    logits, top_k = torch.randn(64, 128256, device="cuda"), torch.zeros(64, dtype=torch.int32, device="cuda")
    graph, found = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):  # which is also the first call
        tokens = ops.sample(logits, top_k=top_k, top_p=0.9)
    for k in (0, 0, 1):
        top_k.fill_(k)
        graph.replay()
        found.append(tokens.clone())
    assert (found[0] != found[1]).sum() > 60
    assert torch.equal(found[2], logits.argmax(-1))


@pytest.mark.gpu
def test_rows_past_two_to_the_31_logits():
    logits = torch.zeros(17000, 128256, dtype=torch.float16, device="cuda")
    wanted = torch.arange(17000, device="cuda") * 7
    logits.scatter_(1, wanted[:, None], 50)
    assert torch.equal(ops.sample(logits, top_p=0.9), wanted)


@pytest.mark.parametrize("settings", [{"temperature": 0.7}, {"top_k": 9, "top_p": 0.8}, {"min_p": 0.1}], ids=str)
def test_the_reports_check_passes_a_right_sampler_and_no_other(settings):
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 40)
    assert fault_in(torch, by_torch(torch, logits, **settings), logits, **settings) is None
    colder = by_torch(torch, logits, **settings | {"temperature": 0.5})
    assert "from their distribution" in fault_in(torch, colder, logits, **settings)
    assert "filtered out" in fault_in(torch, by_torch(torch, logits), logits, **settings | {"top_k": 9})


@SLOW
def test_the_reports_cases_pass():
    torch.manual_seed(0)
    assert {case.work().status for case in conformance.cases(Subject("sm_90", True))} == {"passed"}


@SLOW
def test_the_benchmark_checks_and_then_runs_each_turn(monkeypatch):
    def pretended(_, rivals, calls):
        assert [rival(0).shape for rival in rivals] == [(2,), (2,)]
        return [1e-5, 4e-5]

    monkeypatch.setattr(benchmark, "device_seconds", pretended)
    monkeypatch.setattr(benchmark, "has_flashinfer", lambda: False)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    with tw.simulate("sm_90"):
        works = [work._replace(shape=(2, 11000)) for work in benchmark.DESIGNED_FOR + benchmark.OTHERS]
        lines = [benchmark.measure(torch, work, "float32", "cpu") for work in works]
    table = benchmark.table_of("", "", ["torch"], lines)
    assert {(len(table.headings), *row[2:]) for row in table.rows} == {(5, "10.0", "40.0", "4.0")}
