"""What each rank runs under torchrun: ops on DTensors, and accelerated models under DDP, FSDP2 and tensor parallelism.

Its arguments are a folder for the outcomes, and the names of the cases.
"""

import gc
import itertools
import json
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerated import assert_near, assert_same_gradients, assert_same_step, batch, ops_in, pair, simulated, step
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import tilewright as tw
from tilewright import models, ops

R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)


def line_of_ranks():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def check_call(call, inputs, placements, expected=None, mesh=None, tolerance=1e-4):
    """Against the same op on whole tensors. With `expected`, the result is placed so, and nothing has moved."""
    mesh, torch_seed = mesh or line_of_ranks(), torch.manual_seed(0)
    inputs = [torch.randn(each, generator=torch_seed) / 2 if type(each) is tuple else each for each in inputs]
    wholes = [each.clone().requires_grad_(each.is_floating_point()) for each in inputs]
    leaves = [
        (each.clone() if placement is None else placed(each, mesh, placement)).requires_grad_(each.is_floating_point())
        for each, placement in zip(inputs, placements, strict=True)
    ]
    with nullcontext() if expected is None else CommDebugMode() as traffic:
        found = call(*leaves)
    exact = call(*wholes)
    if expected is not None:
        assert found.placements == (expected,) and not traffic.get_total_counts()
    assert_near(found, exact, tolerance)
    weights = torch.randn_like(exact)
    (found.full_tensor() * weights).sum().backward()
    (exact * weights).sum().backward()
    for number, (leaf, whole) in enumerate(zip(leaves, wholes, strict=True)):
        if whole.requires_grad:
            assert_near(leaf.grad, whole.grad, tolerance, f"gradient {number} with {placements}")


def placed(tensor, mesh, placement):
    if placement is P:
        return DTensor.from_local(tensor / mesh.size(), mesh, [P])
    return distribute_tensor(tensor, mesh, placement if type(placement) is tuple else [placement])


def products():
    def layer(a, b, bias, **options):
        return ops.matmul(a, b, bias=bias, **options)

    shapes = (5, 16), (16, 24), (24,)
    check_call(layer, shapes, (R, S1, S0), S1)
    check_call(layer, shapes, (S1, S0, R), P)
    check_call(layer, shapes, (S0, None, None), S0)
    check_call(layer, shapes, (R, R, R), R)
    check_call(layer, ((2, 5, 16), (2, 16, 24), (1, 5, 1)), (S0, S0, R), S0)
    check_call(lambda *given: layer(*given, activation="relu"), shapes, (S1, S0, R))
    for placements in itertools.product((S0, S1, P), (S0, S1), (S0,)):
        check_call(layer, shapes, placements)
    check_call(lambda x, w, v: ops.matmul(ops.matmul(x, w), v), ((5, 16), (16, 24), (24, 8)), (S1, S0, S1))


def layers():
    mlp = (2, 4, 32), (32, 32), (32, 32), (32, 32)
    check_call(ops.gated_mlp, mlp, (R, S0, S0, S1), P)
    check_call(ops.gated_mlp, mlp, (S0, R, R, R), S0)
    for placements in ((R, S0, S0, S1, R), (S0, R, R, R, S0)):
        check_call(lambda *given: ops.gated_mlp(*given[:4], residual=given[4]), (*mlp, mlp[0]), placements)
    check_call(ops.gated_activation, mlp[1:3], (S1, S1), S1)
    for placements, expected in (((R, S0, S0), S1), ((S1, S1, R), P), ((S0, R, R), S0)):
        check_call(ops.fp8_linear, ((8, 32), (32, 32), (32,)), placements, expected, tolerance=0.1)
    labels = torch.tensor([3, -100, -100, 5, 39, 0, 1])
    for reduction, placements in itertools.product(("mean", "sum", "none"), ((S0, R, S0), (R, S0, None))):
        loss = lambda *given: ops.linear_cross_entropy(*given, reduction=reduction)  # noqa: E731
        check_call(loss, ((7, 32), (40, 32), labels), placements)
    experts = (6, 32), (4, 64, 32), (4, 32, 32), torch.arange(12).view(6, 2) % 4, (6, 2)
    check_call(ops.moe, experts, (S0, R, R, S0, S0), S0)
    check_call(ops.moe, experts, (R, S1, S2, R, R))
    check_call(lambda *given: ops.moe(*given, interleaved=True), experts, (R, S1, S2, R, R), P)


def rows():
    def norm(x, weight, residual):
        return ops.rms_norm(x, 32, weight, residual=residual)[0]

    shapes = (2, 5, 32), (32,), (2, 5, 32)
    check_call(norm, shapes, (S1, R, S1), S1)
    check_call(norm, shapes, (P, R, S1))
    check_call(norm, shapes, (S2, S0, S2))
    check_call(lambda x, *others: ops.layer_norm(x, 32, *others), ((1, 32), (32,), (32,)), (S0, R, R), S0)
    check_call(lambda x: ops.softmax(x, 1), ((6, 32),), (S0,), S0)
    check_call(lambda x: ops.softmax(x, 1), ((6, 32),), (S1,))
    for placement in (S0, S1, S2):
        check_call(ops.rotary, ((2, 2, 6, 16), (2, 6, 8), (2, 6, 8)), (placement, None, None), placement)


def sequences():
    def attend(q, k, v, sinks, mask=None):
        return ops.attention(q, k, v, mask, is_causal=True, enable_gqa=True, sinks=sinks)

    def shapes(heads, key_heads):
        return (2, heads, 8, 16), (2, key_heads, 8, 16), (2, key_heads, 8, 16), (heads,)

    check_call(attend, shapes(4, 2), (S1, S1, S1, S0), S1)
    check_call(attend, shapes(2, 1), (S1, R, R, R), S1)
    check_call(attend, shapes(4, 2), (S0, S0, S0, R), S0)
    check_call(attend, shapes(6, 3), (S1, S1, S1, S0))  # a rank's heads are not those of its keys
    check_call(attend, shapes(4, 2), (S2, S2, S2, R))
    is_token = (torch.arange(8) < torch.tensor([[8], [5]]))[:, None, None]
    check_call(attend, (*shapes(4, 2), is_token), (S1, S1, S1, S0, None), S1)
    check_call(attend, (*shapes(4, 2), is_token), (S0, S0, S0, R, S0))
    of_each_head = (torch.arange(8) < torch.tensor([[8], [5], [3], [1]]))[None, :, None]
    check_call(attend, (*shapes(4, 2), of_each_head), (S1, S1, S1, S0, S1))
    recurrent = (1, 2, 8, 16), (1, 2, 8, 16), (1, 4, 8, 16), -torch.ones(1, 4, 8), torch.ones(1, 4, 8) / 4
    check_call(ops.gated_delta_rule, recurrent, [S1] * 5, S1)
    check_call(ops.linear_attention, [(1, 2, 8, 16)] * 3, [S1] * 3, S1)


def refusals():
    x = placed(torch.ones(4, 32), line_of_ranks(), S0)
    for call, message in (
        (lambda: ops.rms_norm(x, 32, dropout_p=0.5), "Dropout takes no DTensor"),
        (lambda: ops.matmul(x, torch.ones(32, 32), out=torch.ones(4, 32)), "cannot write"),
        (lambda: ops.quantize(x), "takes no DTensor"),
    ):
        with pytest.raises(tw.Error, match=message):
            call()


def compiled():
    def mlp(x, *weights):
        return ops.gated_mlp(ops.rms_norm(x, 32), *weights)

    call = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    check_call(call, ((8, 32), (32, 32), (32, 32), (32, 32)), (R, S0, S0, S1))


def two_axes():
    mesh = init_device_mesh("cpu", (2, 2))
    check_call(ops.gated_mlp, ((5, 32), (32, 32), (32, 32), (32, 32)), ((S0, R), (R, S0), (R, S0), (R, S1)), mesh=mesh)
    for placements in (((S1, S1), (S0, S0), (R, R)), ((S0, S1), (S1, S0), (S0, R)), ((S0, S0), (R, R), (R, R))):
        check_call(lambda a, b, c: ops.matmul(a, b, bias=c), ((5, 16), (16, 24), (24,)), placements, mesh=mesh)


def check_data_parallel(wrapped, ours, stock, tolerance=5e-4):
    """Two steps' gradients are summed. Each rank has a batch of its own, and gets the mean over the ranks."""
    ranks = dist.get_world_size()
    for first in (0, ranks):
        found = step(wrapped, batch(seed=first + dist.get_rank()))
        for rank in range(ranks):
            (stock(**batch(seed=first + rank)).loss / ranks).backward()
    assert "linear_cross_entropy" in ops_in(found.loss) and getattr(found.logits, "elements", 0) is None
    assert_same_gradients(ours, stock, tolerance)


def ddp():
    for finds_unused in (False, True):  # the Trainer's default is to find them
        ours, stock = pair()
        wrapped = torch.nn.parallel.DistributedDataParallel(ours, find_unused_parameters=finds_unused)
        check_data_parallel(wrapped, ours, stock)


def sharded(model, groups=(), **options):
    for modules in (*model.model.layers, *groups, model):
        fully_shard(modules, mesh=line_of_ranks(), **options)
    return model


def fsdp():
    ours, stock = pair()
    check_data_parallel(sharded(ours), ours, stock)
    assert_near(ours(**batch()).logits, stock(**batch()).logits)
    ours, stock = pair(initializer_range=0.1)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.bfloat16)
    ours.gradient_checkpointing_enable()
    check_data_parallel(sharded(ours, mp_policy=policy), ours, stock, 0.05)


def fsdp_with_a_sharded_head():
    for is_grouped in (False, True):
        ours, stock = pair("qwen2")
        groups = [[ours.model.norm, ours.lm_head]] if is_grouped else [ours.lm_head, ours.model.layers[0].mlp.up_proj]
        for modules in groups:
            fully_shard(modules, mesh=line_of_ranks())
        check_data_parallel(sharded(ours), ours, stock)
        with pytest.raises(tw.Error, match="freed"):
            ours(**batch()).logits.sum()
        assert_near(ours(**batch(), output_logits=True).logits, stock(**batch()).logits)


def fsdp_with_outputs_changed_in_place():
    """As activation steering does. FSDP's own hook on an output is lost if that is a view."""
    ours, stock = pair()
    sharded(ours)
    for layer in (*ours.model.layers, *stock.model.layers):
        layer.register_forward_hook(lambda _, __, out: out.add_(0.1))
    check_data_parallel(ours, ours, stock)


def fsdp_first():
    ours, stock = (pair("qwen2")[1] for _ in range(2))
    fully_shard(ours.lm_head, mesh=line_of_ranks())
    assert not models.accelerate(sharded(ours)).acceleration.left
    check_data_parallel(ours, ours, stock)


def torchs_tensor_parallelism():
    """With sequence parallelism for the last norm."""
    for fp8 in (False, True):
        ours, stock = pair("qwen2", fp8=fp8, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.05)
        plan = {f"model.layers.*.*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
        plan |= {f"model.layers.*.*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
        plan["lm_head"] = ColwiseParallel(input_layouts=S1, output_layouts=R)
        plan["model.norm"] = SequenceParallel()
        mesh = line_of_ranks()
        ours.model.norm.register_forward_pre_hook(lambda _, x: DTensor.from_local(x[0], mesh).redistribute(mesh, [S1]))
        parallelize_module(ours, mesh, plan)
        found, _ = assert_same_step(ours, stock, batch(2), 0.2 if fp8 else 5e-4)
        assert {"gated_activation", "attention", "rms_norm"} | ({"fp8_linear"} if fp8 else set()) <= ops_in(found.loss)


def transformers_tensor_parallelism():
    import transformers

    for family in ("qwen3", "mixtral"):
        _, stock = pair(family, num_attention_heads=4, num_key_value_heads=2, output_router_logits=False)
        stock.save_pretrained(folder := Path(sys.argv[1]) / family)
        dist.barrier()
        layout = transformers.distributed.DistributedConfig(tp_size=2)
        ours = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=layout).train()
        assert models.accelerate(ours).acceleration.left.keys() == {"loss"}
        found, exact = (step(model, batch(2)) for model in (ours, stock))
        assert_near(found.loss, exact.loss)
        assert_same_gradients(ours.model.embed_tokens, stock.model.embed_tokens)
        assert_same_gradients(ours.model.layers[0].self_attn, stock.model.layers[0].self_attn)
        assert {"attention", "rotary", "moe" if family == "mixtral" else "gated_activation"} <= ops_in(found.loss)


def main(folder, *cases):
    dist.init_process_group("gloo")
    outcomes = {}
    for case in cases:
        try:
            with simulated():
                globals()[case]()
            outcomes[case] = "passed"
        except Exception:
            outcomes[case] = traceback.format_exc()
    (Path(folder) / f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.barrier()
    gc.collect()  # torch can hang if a DDP model is the last to hold the group
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
