"""Where fla or causal-conv1d is installed, transformers sends even a CPU's tensors to their GPU kernels."""

import inspect
import sys


def on_torch_paths(model):
    """From now on, its family runs transformers' own code in torch."""
    for source in {sys.modules[type(module).__module__] for module in model.modules()}:
        for name, function in vars(source).copy().items():
            is_switch = inspect.isfunction(function) and "is_new_implementation" in function.__code__.co_freevars
            if is_switch and inspect.getclosurevars(function).nonlocals["is_new_implementation"]:
                setattr(source, name, function.__wrapped__)
    return model
