"""With fp8, a norm rounds its result for the layers after it. They may use that only while it is still true."""

import pytest
import torch
from accelerated import assert_near, assert_same_gradients, batch, pair, simulated, step
from products import slow


def doubled_in_place(module, arguments):
    with torch.no_grad():
        arguments[0].mul_(2)


@pytest.mark.parametrize("hook", [None, pytest.param(doubled_in_place, marks=slow)])
def test_the_layers_take_the_norms_rounding_unless_a_hook_has_changed_their_input(hook):
    (ours, stock), seen = pair(fp8=True, initializer_range=0.05), []
    for model in (ours, stock) if hook else ():
        model.model.layers[0].mlp.register_forward_pre_hook(hook)
    ours.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _, x: seen.append((x[0], len(vars(x[0])))))
    with simulated():
        found, exact = (step(model, batch()) for model in (ours, stock))
    assert_near(found.loss, exact.loss, 0.01)
    assert_same_gradients(ours, stock, 0.2)
    assert [(count, vars(x)) for x, count in seen] == [(1, {})]


@slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    ours, stock = pair(fp8=True, initializer_range=0.05)
    with simulated(), mode():
        assert_near(ours(**batch()).logits, stock(**batch()).logits, 0.1)
