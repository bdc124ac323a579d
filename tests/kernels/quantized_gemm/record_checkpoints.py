"""Records tests/data/checkpoints.safetensors: layers as the projects' own code saves them, and then unpacks them.

Run it with AutoGPTQ 0.7.1, GPTQModel 7.7.0, AutoAWQ 0.2.9 and compressed-tensors 0.21.0 importable. The weights are
random. Each layer has the tensors of its `state_dict`, and `unpacked`, which is `[n, k]`.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

FILE = Path(__file__).parents[2] / "data/checkpoints.safetensors"
N, K = 32, 96


def module(name):
    """Without running its packages' `__init__.py`, which import every model and GPU kernel."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def on_grid(bits, groups, least_zero=0, symmetric=False):
    """A layer whose weights quantise exactly, with its scales and zero points. `groups` has each column's."""
    count = int(groups.max()) + 1
    scales = ((torch.rand(N, count) + 0.5) / 2**bits).half()
    zeros = torch.full((N, count), 2 ** (bits - 1)) if symmetric else torch.randint(least_zero, 2**bits, (N, count))
    linear = torch.nn.Linear(K, N, bias=False)
    linear.weight.data = (torch.randint(2**bits, (N, K)) - zeros[:, groups]) * scales[:, groups].float()
    return linear, scales, zeros.float()


def groups_of(size, act_order):
    return (torch.randperm(K) if act_order else torch.arange(K)).int() // (K if size == -1 else size)


def saved(layer):
    return {name: tensor.clone() for name, tensor in layer.state_dict().items()}


def auto_gptq(bits, size, act_order=False, symmetric=False):
    """It cannot save a zero point of 0."""
    groups = groups_of(size, act_order)
    linear, scales, zeros = on_grid(bits, groups, 1, symmetric)
    layer = module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(bits, size, K, N, bias=False)
    layer.pack(linear, scales, zeros, groups)
    layer.scales = layer.scales.half()
    return saved(layer) | {"unpacked": layer(torch.eye(K).half()).T}


def gptq_model(bits, size, version):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model as utilities

    groups = groups_of(size, act_order=True)
    layer = TorchLinear(bits=bits, group_size=size, sym=False, desc_act=True, in_features=K, out_features=N, bias=False)
    layer.pack_original(*on_grid(bits, groups), groups)
    if version == 1:
        utilities.convert_gptq_v2_to_v1_format_module(layer, layer)
    tensors = saved(layer)
    if version == 1:
        utilities.convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    return tensors | {"unpacked": layer.dequantize_weight().T}


def awq(size):
    gemm = module("awq.modules.linear.gemm")
    linear, scales, zeros = on_grid(4, groups_of(size, act_order=False))
    layer = gemm.WQLinear_GEMM.from_linear(linear, 4, size, scales=scales.T.float(), zeros=zeros.T)
    return saved(layer) | {"unpacked": gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, size).T}


def compressed(preset, shape=(N - 4, K), **changes):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = weights = scheme.weights.model_copy(update=changes)
    layer = torch.nn.Linear(*shape[::-1], bias=False, dtype=torch.bfloat16).requires_grad_(False)
    layer.weight *= torch.rand(shape[0], 1) + 0.1
    quantization.initialize_module_for_quantization(layer, scheme)
    counts = torch.atleast_2d(layer.weight_scale).shape
    block = weights.block_structure or [side // count for side, count in zip(shape, counts, strict=True)]
    low, high = (
        sign * torch.nn.functional.max_pool2d(sign * layer.weight[None], block, ceil_mode=True)[0] for sign in (-1, 1)
    )
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.copy_(generate_gparam(low.min(), high.max()))
    found = calculate_qparams(low, high, weights, getattr(layer, "weight_global_scale", None))
    for parameter, values in zip((layer.weight_scale, layer.weight_zero_point), found, strict=True):
        parameter.copy_(values.view(parameter.shape))
    compress_module(layer)
    tensors = {name: tensor for name, tensor in saved(layer).items() if name.startswith("weight")}
    decompress_module(layer)
    return tensors | {"unpacked": layer.weight.data}


def main():
    torch.manual_seed(0)
    layers = {
        "gptq/symmetric": auto_gptq(4, 32, symmetric=True),
        "gptq/act-order, with a short last group": auto_gptq(4, 64, act_order=True),
        "gptq/eight bits, for whole rows": auto_gptq(8, -1),
        "gptq/zero points of 0": gptq_model(4, 32, version=1),
        "gptq_v2/four bits": gptq_model(4, 32, version=2),
        "gptq_v2/eight bits": gptq_model(8, 32, version=2),
        "awq/four bits": awq(32),
        "compressed-tensors/W4A16": compressed("W4A16", group_size=32),
        "compressed-tensors/W4A16_ASYM": compressed("W4A16_ASYM", group_size=32),
        "compressed-tensors/W8A16": compressed("W8A16", strategy="channel", group_size=None, symmetric=False),
        "compressed-tensors/W8A8": compressed("W8A8"),
        "compressed-tensors/FP8": compressed("FP8"),
        "compressed-tensors/FP8_BLOCK": compressed("FP8_BLOCK", (132, 144)),
        "compressed-tensors/MXFP4A16": compressed("MXFP4A16"),
        "compressed-tensors/NVFP4A16": compressed("NVFP4A16"),
    }
    save_file({f"{name}/{key}": x.contiguous() for name, layer in layers.items() for key, x in layer.items()}, FILE)


if __name__ == "__main__":
    main()
