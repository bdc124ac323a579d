"""Packing loses nothing, reads checkpoints as their own projects do, and names what is wrong with its input."""

import copy
import pickle
from collections import defaultdict
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from machines import on
from places import DATA
from quantized_weights import BF16, E8M0, FORMATS, exact_weights, product, random_weights
from safetensors.torch import load_file

import tilewright as tw
from tilewright import ops

slow = pytest.mark.exhaustive
QUICK = "awq/four bits", "gptq/zero points of 0", "compressed-tensors/W4A16_ASYM", "compressed-tensors/NVFP4A16"
LAYERS = defaultdict(dict)  # made by record_checkpoints.py
for key, tensor in load_file(DATA / "checkpoints.safetensors").items():
    layer, _, name = key.rpartition("/")
    LAYERS[layer][name] = tensor


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with tw.simulate("sm_80") if request.param == "cpu" else nullcontext():
        yield request.param


def pack_layer(name, **tensors):
    method = name.partition("/")[0]
    if method == "compressed-tensors":
        return ops.pack_compressed_tensors(**tensors)
    return ops.pack_awq(**tensors) if method == "awq" else ops.pack_gptq(**tensors, checkpoint_format=method)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name in QUICK else slow) for name in sorted(LAYERS)])
@pytest.mark.thinned
def test_a_checkpoints_layer_is_what_its_project_unpacks(device, name):
    tensors = {key: tensor.to(device) for key, tensor in LAYERS[name].items()}
    theirs = tensors.pop("unpacked")
    ours = pack_layer(name, **tensors).dequantize(theirs.dtype)
    # They round NVFP4's scale over the global one, and then its product with a code.
    torch.testing.assert_close(ours, theirs, atol=0, rtol=2**-7 if "NVFP4" in name else 0)


@slow
def test_what_a_checkpoint_saves_needlessly_is_left_out(device):
    tensors = {key: x.to(device) for key, x in LAYERS["gptq/symmetric"].items() if key != "unpacked"}
    assert tensors.keys() >= {"qzeros", "g_idx"}
    assert ops.pack_gptq(**tensors).unpack().keys() == {"codes", "scales", "format", "group_size"}


def round_trip(**plain):
    return tuple(ops.pack_weights(**plain).unpack()[name] for name in plain if name not in ("format", "group_size"))


@on("sm_80")
@pytest.mark.parametrize(
    ("form", "group", "scale_type"),
    [
        ("int4", 48, np.float16),
        pytest.param("int8", 200, np.float32, marks=slow),
        *(pytest.param(form, 64, BF16, marks=slow) for form in FORMATS),
    ],
)
def test_unpacking_gives_back_every_bit(machine, form, group, scale_type):
    plain = random_weights(form, 70, 200, group, scale_type, zeros=form.startswith("int"), act_order=group < 200)
    if form == "nvfp4":
        plain["tensor_scale"] = np.linspace(1, 2, 70, dtype=np.float32)
    else:
        plain["scales"][0, -1] = 2.0**-24 if scale_type is np.float16 else 2.0**-127
        plain["scales"][:2, 0] = 2.0**15 if scale_type is np.float16 else 2.0**127
    given = [array for array in plain.values() if isinstance(array, np.ndarray)]
    assert [(x.dtype, x.tobytes()) for x in machine(round_trip, **plain)] == [(x.dtype, x.tobytes()) for x in given]


@slow
@pytest.mark.parametrize("per", [32, 16])
def test_what_quantize_gives_is_packed_as_it_is(device, per):
    w = torch.randn(24, 128, device=device)
    codes, scales, *of_tensor = ops.quantize(w, "e2m1", per=(1, per))
    packed = ops.pack_weights(
        codes, scales, format="nvfp4" if of_tensor else "mxfp4", tensor_scale=[*of_tensor, None][0]
    )
    assert (packed.dequantize(torch.half) - w).norm() < 0.15 * w.norm()


@slow
@on("sm_80")
def test_one_scale_for_the_tensor_or_for_each_block(machine):
    plain, x = random_weights("e4m3", 40, 256), np.eye(256, dtype=BF16)[::17]
    blocks = plain["scales"][::32]
    for scales, size, spread in (
        (blocks, (32, 128), blocks.repeat(32, 0)[:40]),
        (blocks[0, 0, ...], None, blocks[0, 0]),
    ):
        found = machine(product, x, **plain | {"scales": scales, "group_size": size})
        exact = exact_weights(**plain | {"scales": np.broadcast_to(spread, (40, 2))})
        np.testing.assert_array_equal(found, exact.T[::17].astype(BF16))


def spoilt(name, at, value, dtype=None):
    plain = random_weights("int4", 24, 128, 64, zeros=True, act_order=name == "group_index")
    plain[name] = plain[name].astype(dtype or plain[name].dtype)
    plain[name][at] = value
    return plain


BAD_VALUES = {
    "row 7 of `codes`": ("codes", (7, 100), 16),
    "row 3 of `codes`.*\n.*Add 8": ("codes", (3, 0), -1, np.int8),
    "`zeros` has a value for row 5": ("zeros", (5, 1), -1, np.int32),
    "`group_index` must give 64 columns to each of 2 groups": ("group_index", 9, 2**30),
    "does not to group 1": ("group_index", slice(None), 0),
}


@on("sm_80")
@pytest.mark.thinned
@pytest.mark.parametrize("message", BAD_VALUES)
def test_a_bad_value_is_named_or_unchecked_gives_nan(machine, message):
    name, at, *_ = BAD_VALUES[message]
    plain, x = spoilt(*BAD_VALUES[message]), np.ones((1, 128), BF16)
    with pytest.raises(tw.Error, match=message):
        machine(product, x, **plain)
    is_nan = np.isnan(machine(product, x, **plain, check=False)[0].astype(float))
    assert np.flatnonzero(is_nan).tolist() == (list(range(24)) if name == "group_index" else [at[0]])


CODES, SCALES = np.zeros((24, 128), np.uint8), np.ones((24, 2), np.float16)
WORDS = np.zeros((16, 32), np.int32)
MISTAKES = {
    "format is 'int4'.*not 'int3'": lambda: ops.pack_weights(CODES, SCALES, format="int3"),
    "`codes` must be a matrix": lambda: ops.pack_weights(CODES[0], SCALES),
    "`scales` must be a torch tensor": lambda: ops.pack_weights(CODES, 1.0),
    "not int32.*\n.*pack_gptq": lambda: ops.pack_weights(WORDS, SCALES),
    "In int4, `scales` is float16.*not float8_e8m0fnu": lambda: ops.pack_weights(CODES, SCALES.astype(E8M0)),
    "In mxfp4, `scales` is float8_e8m0fnu": lambda: ops.pack_weights(CODES, SCALES, format="mxfp4"),
    "24 rows and 2 groups.*need 24 and 8": lambda: ops.pack_weights(CODES, CODES[:, :2], format="nvfp4"),
    "2 rows and 2 groups.*need 24 and 2": lambda: ops.pack_weights(CODES, SCALES[:2]),
    "do not divide into 3 groups": lambda: ops.pack_weights(CODES, SCALES[:, [0, 0, 0]]),
    "need 24 and 4": lambda: ops.pack_weights(CODES, SCALES, group_size=32),
    "multiple of 16 columns.*not 8": lambda: ops.pack_weights(CODES[:, :16], SCALES),
    "group_size is a whole number": lambda: ops.pack_weights(CODES, SCALES, group_size=0),
    "mxfp4 is 32 columns": lambda: ops.pack_weights(CODES, CODES[:, :2], format="mxfp4", group_size=64),
    r"`zeros` has shape \(24, 1\)": lambda: ops.pack_weights(CODES, SCALES, CODES[:, :1]),
    "e4m3 has no zero points": lambda: ops.pack_weights(CODES, SCALES, CODES[:, :2], format="e4m3"),
    "Only nvfp4 has a `tensor_scale`": lambda: ops.pack_weights(CODES, SCALES, tensor_scale=2.0),
    "each of the 128 columns": lambda: ops.pack_weights(CODES, SCALES, group_index=WORDS[0]),
    "`group_index` is int32 or int64": lambda: ops.pack_weights(CODES, SCALES, group_index=CODES[0]),
    "3 bits for each": lambda: ops.pack_gptq(WORDS, WORDS[:2, :3], SCALES.T),
    "`scales` has scales for 24 rows": lambda: ops.pack_gptq(WORDS, WORDS[:2, :4], SCALES.T),
    "checkpoint_format is": lambda: ops.pack_gptq(WORDS, WORDS, SCALES, checkpoint_format="marlin"),
    "AWQ's qweight is": lambda: ops.pack_awq(WORDS, WORDS[:2, :4], SCALES.T),
    "needs its `weight_shape`": lambda: ops.pack_compressed_tensors(weight_packed=WORDS, weight_scale=SCALES),
    "`weight` is int8 or float8_e4m3fn": lambda: ops.pack_compressed_tensors(weight=SCALES, weight_scale=SCALES),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with tw.simulate("sm_80"), pytest.raises(tw.Error, match=message):
        MISTAKES[message]()


@slow
def test_the_ends_of_the_ranges():
    codes, scales, x = torch.ones(8, 256, dtype=torch.uint8), torch.ones(8, 2), torch.full((1, 256), 2.0**-20).half()
    with tw.simulate("sm_80"):
        assert (ops.quantized_matmul(x, ops.pack_weights(codes, 1.5 * scales, -999 * scales)) == 1500 / 4096).all()
        with pytest.raises(tw.Error, match="floats from -1000 to 1000"):
            ops.pack_weights(codes, scales, -1500 * scales)
        largest = ops.pack_weights((448.0 * codes).to(torch.float8_e4m3fn), 57344 * scales.half(), format="e4m3")
        assert (ops.quantized_matmul(x, largest) == 448 * 14).all()
        uneven = ops.pack_weights(codes, scales, group_index=torch.zeros(256, dtype=torch.int32), check=False)
        assert uneven.dequantize(torch.half).isnan().all()


def test_a_group_size_that_the_tensors_do_not_tell():
    words, zeros, scales = (
        torch.zeros(*shape, dtype=torch.int32, device="meta") for shape in ((24, 8), (2, 1), (2, 8))
    )
    with pytest.raises(tw.Error, match="96 each, or 128"):
        ops.pack_gptq(words, zeros, scales.half())
    assert ops.pack_gptq(words, zeros, scales.half(), group_size=96).group_size == 96
    layer = {"weight": torch.zeros(8, 192, dtype=torch.int8, device="meta"), "weight_scale": scales.T.float()}
    assert ops.pack_compressed_tensors(**layer, group_size=128).group_size == 128


def test_the_private_order_can_be_copied_but_not_saved():
    with tw.simulate("sm_80"):
        packed = ops.pack_weights(torch.ones(24, 128, dtype=torch.uint8), torch.ones(24, 2))
        assert (copy.deepcopy(packed).dequantize(torch.half) == -7).all()
    for each in (packed, packed.as_linear()):
        assert repr(copy.deepcopy(each)) == repr(copy.copy(each)) == repr(each)
        with pytest.raises(tw.Error, match="state_dict"):
            pickle.dumps(each)
