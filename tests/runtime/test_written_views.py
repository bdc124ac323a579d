"""A compiled op writes to the very elements of a view that it was given."""

import pytest
import torch

import tilewright as tw


@tw.op(mutates=("first", "others"), fake=lambda first, others: first)
def count(first, others=()):
    for step, view in enumerate((first, *others), 1):
        view += step
    return first


VIEWS = {
    "a layer": lambda x: count(x[1]),
    "the first rows": lambda x: count(x[:2]),
    "the last columns": lambda x: count(x[..., 3:]),
    "two of one base": lambda x: count(x[:, 0], (x[:, 2].T,)),
}


@pytest.mark.parametrize(
    ("backend", "dynamic", "mode"),
    [
        ("aot_eager", False, torch.no_grad),
        pytest.param("inductor", True, torch.no_grad, marks=pytest.mark.exhaustive),
        pytest.param("inductor", True, torch.inference_mode, marks=pytest.mark.exhaustive),
        pytest.param("inductor", False, torch.no_grad, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("name", VIEWS)
def test_views_of_an_input_that_is_itself_a_view(name, backend, dynamic, mode):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: VIEWS[name](x) + 1, backend=backend, dynamic=dynamic, fullgraph=True)
    for width in (5, 6):
        with mode():
            found, expected = torch.zeros(9, 4, width), torch.zeros(9, 4, width)
            assert torch.equal(compiled(found[2:5]), VIEWS[name](expected[2:5]) + 1)
        assert torch.equal(found, expected)
