"""Atoms on plain matrices."""

import warnings

import numpy as np
import pytest
from atom_names import AMPERE, HOPPER, MMA_SYNC, VOLTA, WGMMA, product, small_integers
from machines import Machine, on

import tilewright as tw
from tilewright import atoms
from tilewright.atoms.batches import one_instruction_each
from tilewright.cuda import driver, nvrtc
from tilewright.targets import as_target, nearest_target

TCGEN05 = [name for name in atoms.names() if name.startswith("tcgen05")]


def sampled(names, step):
    """Every `step`th runs always, and the others with --everything."""
    return [pytest.param(name, marks=[pytest.mark.exhaustive] if i % step else []) for i, name in enumerate(names)]


@on("sm_70", "sm_90")
def test_volta_sums_rows(machine):
    a = np.arange(1, 9, dtype=np.float16).repeat(4).reshape(8, 4)
    d = machine(atoms.get(VOLTA), a, np.ones((4, 8), np.float16), np.zeros((8, 8), np.float32))
    assert d.dtype == np.float32
    assert d.tolist() == [[4 * row] * 8 for row in range(1, 9)]


@pytest.mark.parametrize("name", MMA_SYNC + sampled(WGMMA, 37))
@pytest.mark.thinned
def test_one_instruction_multiplies_each_matrix(name):
    atom = atoms.get(name)
    operands = small_integers(atom, (3,))
    with tw.simulate(atom.targets[0]) as run:
        d = atom(*operands)
    assert d.dtype == atom.dtype("d").numpy
    np.testing.assert_array_equal(d, product(*operands))
    assert {opcode: n for opcode, n in run.instructions.items() if "mma." in opcode and ".m" in opcode} == {
        name: 3 * atom.warps
    }


@pytest.mark.parametrize("name", sampled(TCGEN05, 113))
@pytest.mark.thinned
def test_one_tcgen05_instruction_multiplies_each_matrix(name):
    atom = atoms.get(name)
    operands = small_integers(atom, (2,))
    with tw.simulate("sm_100") as run:
        d = atom(*operands)
    assert d.dtype == atom.dtype("d").numpy
    np.testing.assert_array_equal(d, product(*operands))
    ((opcode, count),) = [(opcode, count) for opcode, count in run.instructions.items() if "mma." in opcode]
    assert name.startswith(opcode + ".m")
    assert count == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", atoms.names())
def test_lane_maps_on_the_gpu(name):
    atom, target = atoms.get(name), nearest_target(driver.device(0).capability).name
    if target not in atom.targets:
        pytest.skip(f"{target} lacks this instruction")
    operands = small_integers(atom, (9,))
    np.testing.assert_array_equal(Machine(target, True)(atom, *operands), product(*operands))


@pytest.mark.parametrize("name", sampled(MMA_SYNC, 7) + sampled(WGMMA, 131) + sampled(TCGEN05, 431))
@pytest.mark.thinned
def test_builds_for_the_first_target_that_has_it(name):
    atom = atoms.get(name)
    buildable = [target for target in atom.targets if as_target(target).capability in nvrtc.supported_capabilities()]
    a, b, c = small_integers(atom, (2,))
    d = np.empty(c.shape, atom.dtype("d").numpy)
    cluster = (2 if "cta_group::2" in name else 1, 1)
    overflows = name in TCGEN05 and atom.n >= 248  # a thread's row of D is more than its registers
    with warnings.catch_warnings(action="ignore" if overflows else "error", category=tw.PerformanceWarning):
        binary = one_instruction_each.build(buildable[0], a, b, c, d, 2, mma=atom._instruction, cluster=cluster)
    assert binary.source.count(name.rpartition(".m")[0] if name in TCGEN05 else name) == 1
    assert binary.cubin
    assert binary.notes == []
    assert overflows or not binary.spill_bytes


@on("sm_90")
@pytest.mark.parametrize("name", [AMPERE, HOPPER])
def test_any_strides_and_batches_that_broadcast(machine, name):
    atom = atoms.get(name)
    a = small_integers(atom, (3, 1))[0].swapaxes(2, 3).copy().swapaxes(2, 3)
    b = np.repeat(small_integers(atom, (2,))[1], 3, axis=-1)[..., 1::3]
    c = small_integers(atom)[2]
    before = [x.copy() for x in (a, b, c)]
    np.testing.assert_array_equal(machine(atom, a, b, c), product(a, b, c))
    np.testing.assert_array_equal(machine(atom, a, b), product(a, b, 0 * c))
    assert all(map(np.array_equal, before, (a, b, c)))


def test_negative_strides_and_an_empty_batch():
    atom = atoms.get(AMPERE)
    a, b, c = (x[::-1, ::-1, ::-1] for x in small_integers(atom, (2,)))
    with tw.simulate("sm_80") as run:
        assert atom(a[:0], b[:0], c[:0]).shape == (0, 16, 8)
        assert not run.instructions
        np.testing.assert_array_equal(atom(a, b, c), product(a, b, c))


def test_torch_tensors_come_back_as_torch_tensors():
    torch = pytest.importorskip("torch")
    atom = atoms.get("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")
    a, b, c = (torch.from_numpy(x.astype(np.float32)) for x in small_integers(atom, (2,)))
    with tw.simulate("sm_80"):
        assert torch.equal(atom(a.bfloat16(), b[0].bfloat16(), c), a @ b[0] + c)
        with pytest.raises(TypeError, match="one library, and these are of NumPy and torch"):
            atom(a.bfloat16(), b.bfloat16(), c.numpy())
        with pytest.raises(tw.Error, match="no gradients, and `c`"):
            atom(a.bfloat16(), b.bfloat16(), c.requires_grad_())


def test_names_by_target():
    counts = {target: len(atoms.names(target)) for target in ("sm_61", "sm_70", "sm_75", "sm_80", "sm_89")}
    assert counts == {"sm_61": 0, "sm_70": 12, "sm_75": 22, "sm_80": 45, "sm_89": 61}
    assert set(MMA_SYNC + WGMMA) - set(atoms.names("sm_90")) == {name for name in MMA_SYNC if "kind::f8f6f4" in name}
    assert set(atoms.names("sm_100")) - set(atoms.names("sm_90")) == set(TCGEN05)
    assert set(atoms.names("sm_100")) - set(atoms.names("sm_103")) == {name for name in TCGEN05 if "kind::i8" in name}
    assert len(TCGEN05) == 12 * (32 + 32 + 16) + 8 * (18 + 18 + 8)
    assert set(atoms.names("sm_120")) == set(MMA_SYNC)
    assert len(WGMMA) == 12 * 32 + 8 * 18
    assert all(atoms.get(name).name == name for name in atoms.names())


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        (AMPERE.replace(".aligned", ""), ValueError, f"nearest names are:\n    {AMPERE}"),
        (AMPERE.replace("k16", "k61"), ValueError, AMPERE),
        ("m8n8k4", ValueError, "mma.sync.aligned.m8n8k4"),
        (
            "tcgen05.mma.cta_group::1.kind::f16",
            ValueError,
            "are:\n    tcgen05.mma.cta_group::1.kind::f16.m128",
        ),
        ("", ValueError, "No atom is named ''"),
        ("mma.sync.aligned.m16n8k64.row.col.s32.s4.s4.s32", NotImplementedError, "4-bit and 6-bit types are out of"),
        ("wgmma.mma_async.sync.aligned.m64n8k256.s32.b1.b1.and.popc", NotImplementedError, "single-bit"),
        ("mma.sp.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32", NotImplementedError, "sparse"),
        (16, TypeError, "is a string"),
    ],
)
def test_unknown_names(name, kind, message):
    with pytest.raises(kind, match=message) as caught:
        atoms.get(name)
    assert isinstance(caught.value, tw.Error)


@pytest.mark.parametrize(
    ("name", "target", "first"),
    [
        (VOLTA, "sm_61", "first target that does is sm_70"),
        (AMPERE, "sm_75", "first target that does is sm_80"),
        ("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32", "sm_86", "first target that does is sm_89"),
        ("mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64", "sm_89", "first target that does is sm_90"),
        ("mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.f32.e4m3.e4m3.f32", "sm_100", "that does is sm_120"),
        (HOPPER, "sm_120", "only target that does is sm_90"),
    ],
)
def test_a_target_that_lacks_the_instruction(name, target, first):
    atom = atoms.get(name)
    with tw.simulate(target), pytest.raises(tw.Error, match=f"{target} does not have {name}.*{first}"):
        atom(*small_integers(atom))


def test_wrong_operands():
    atom = atoms.get(AMPERE)
    a, b, c = small_integers(atom, (2,))
    with pytest.raises(tw.Error, match="simulate"):
        atom(a, b, c)
    with tw.simulate("sm_80"):
        with pytest.raises(ValueError, match=r"takes `b` as \(16, 8\).*not \(2, 8, 16\)"):
            atom(a, b.swapaxes(1, 2), c)
        with pytest.raises(ValueError, match=r"takes `c` as \(16, 8\).*not \(8,\)"):
            atom(a, b, c[0, 0])
        with pytest.raises(TypeError, match="takes `a` as float16, not float32"):
            atom(a.astype(np.float32), b, c)
        with pytest.raises(ValueError, match=r"do not broadcast.*`c` has \(3,\)"):
            atom(a, b, c[[0, 1, 0]])
        with pytest.raises(TypeError, match="`a` must be a torch tensor or a NumPy array"):
            atom(a.tolist(), b, c)
        with pytest.raises(TypeError, match="tf32 is passed as float32"):
            atoms.get("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32")(a[..., :8], b[:, :8], c)
