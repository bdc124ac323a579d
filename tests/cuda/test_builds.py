"""Compiling with no GPU. `make test` runs this file twice: with NVRTC 13, and with NVRTC 12."""

import warnings

import numpy as np
import pytest

import tilewright as tw
from tilewright import atoms, ops
from tilewright.cuda import nvrtc
from tilewright.cuda.printer import cuda_source
from tilewright.kernels.attention.checks import Settings
from tilewright.kernels.attention.op import NO_EXTRAS, attention_backward, attention_forward
from tilewright.kernels.gemm.configs import configs_for
from tilewright.kernels.gemm.kernel import gemm
from tilewright.runtime import variants
from tilewright.targets import TARGETS, Feature, as_target

EXHAUSTIVE = [pytest.mark.exhaustive]
MAJOR = nvrtc.version()[0]
BUILDABLE = [target for target in TARGETS.values() if target.capability in nvrtc.supported_capabilities()]
# The two compilers take in turn the targets that both can build.
SAMPLE = [
    t
    for i, t in enumerate(TARGETS.values())
    if t in BUILDABLE and (t.last_cuda or t.first_cuda >= (13, 0) or i % 2 == MAJOR % 2)
]


def build_gemm(target, number, dtype=tw.float16, transposes="nt", columns=64, result=None):
    x = np.zeros((columns, columns), dtype.numpy)
    a, b = (x.T if letter == "t" else x for letter in transposes)
    binary = gemm.build(
        target, a, b, x.astype((result or dtype).numpy), **configs_for(target, dtype)[number].keywords()
    )
    # NVRTC 13.0 puts 8 bytes by in a few of the widest tiles when A is transposed.
    assert binary.spill_bytes <= (nvrtc.HARMLESS_SPILL_BYTES if columns % 8 else 8 * (transposes == "tn"))
    assert not [note for note in binary.notes if f"{target} has no bfloat16" not in note]
    assert 0 < binary.registers <= 255
    assert binary.shared_bytes <= target.shared_bytes
    assert "#include" not in binary.source


@pytest.mark.parametrize("target", SAMPLE, ids=str)
def test_gemm_builds_without_spills(target):
    build_gemm(target, 0)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:(?s).*has no bfloat16")
@pytest.mark.parametrize("target", BUILDABLE, ids=str)
@pytest.mark.parametrize("transposes", ["nn", "nt", "tn", "tt"])
def test_every_gemm_builds_without_spills(target, transposes):
    def those_for_this_order(dtype):
        order = transposes[0] == "n", transposes[1] == "t"
        return [number for number, config in enumerate(configs_for(target, dtype)) if config.loads_whole_lines(order)]

    for number in those_for_this_order(tw.float16):
        build_gemm(target, number, tw.float16, transposes)
        if not configs_for(target, tw.float16)[number].needs_aligned_operands:
            build_gemm(target, number, tw.float16, transposes, columns=67)
    for number in those_for_this_order(tw.bfloat16):
        build_gemm(target, number, tw.bfloat16, transposes, result=tw.float32)


@pytest.fixture
def built(monkeypatch):
    """The programs that would have been simulated."""
    programs = []
    monkeypatch.setattr(variants, "simulate_launch", lambda run, code, *_: programs.append(code.program))
    return programs


def large(dtype, rows=4096, columns=4096):
    return np.zeros((rows, columns), dtype.numpy)


def scaled(element, scale, blocks):
    x, scales = large(element, columns=4096 // element.numbers), large(scale, columns=blocks)
    return ops.scaled_matmul(x, x.T, scales, scales.T, out_dtype=tw.bfloat16)


LARGE_PRODUCTS = {
    "bf16": lambda: ops.matmul(large(tw.bfloat16), large(tw.bfloat16).T),
    "tf32": lambda: ops.matmul(large(tw.float32), large(tw.float32).T, precision="tf32"),
    "odd": lambda: ops.matmul(large(tw.float16), large(tw.float16, columns=4099)),
    "gelu": lambda: ops.matmul(large(tw.float16), large(tw.float16), bias=large(tw.float16)[0], activation="gelu"),
    "decode": lambda: ops.matmul(large(tw.float16, 16), large(tw.float16).T),
    "syrk": lambda: ops.syrk(large(tw.bfloat16)),
    "fp8": lambda: scaled(tw.float8_e4m3fn, tw.float32, 1),
    "fp8 in blocks": lambda: scaled(tw.float8_e4m3fn, tw.float32, 32),
    "mxfp8": lambda: scaled(tw.float8_e4m3fn, tw.float8_e8m0fnu, 128),
    "mxfp4": lambda: scaled(tw.float4_e2m1fn_x2, tw.float8_e8m0fnu, 128),
    "nvfp4": lambda: scaled(tw.float4_e2m1fn_x2, tw.float8_e4m3fn, 256),
}


@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(t, name, marks=[] if (MAJOR, t, name) in ((12, 103, "nvfp4"), (13, 100, "bf16")) else EXHAUSTIVE)
        for t in (target.capability for target in BUILDABLE if target.has(Feature.TCGEN05))
        for name in LARGE_PRODUCTS
    ],
)
def test_large_products_build_with_tcgen05_and_no_spills(built, target, name):
    with tw.simulate(target, sms=148):
        LARGE_PRODUCTS[name]()
    binaries = [nvrtc.compile_program(program, target) for program in built]
    assert [(binary.spill_bytes, binary.notes) for binary in binaries] == [(0, [])] * len(binaries)
    sources = "".join(binary.source for binary in binaries)
    assert ("tcgen05.mma.cta_group::2" if name in ("bf16", "syrk") else "tcgen05.mma") in sources
    assert "mma.sync" not in sources


@pytest.mark.parametrize(
    ("target", "size", "is_backward"),
    [
        pytest.param(
            target,
            size,
            is_backward,
            id=f"{target}-{size}-{'backward' if is_backward else 'forward'}",
            marks=[] if (MAJOR, target.capability, size) in ((12, 70, 64), (13, 90, 128)) else EXHAUSTIVE,
        )
        for target in BUILDABLE
        for size in (64, 128, 256)
        for is_backward in (False, True)
        if target.capability >= 70
    ],
)
@pytest.mark.exhaustive
def test_attention_builds_without_a_warning(built, target, size, is_backward):
    q, settings = np.zeros((1, 2, 1024, size), np.float16), tuple(Settings(is_causal=True))
    inputs = q, q, q, None, NO_EXTRAS
    with tw.simulate(target, sms=4):
        results = attention_forward(*inputs, settings, True)
        if is_backward:
            built.clear()
            attention_backward(inputs, *results, q, None, settings, ())
    with warnings.catch_warnings():
        if target.capability in (70, 72) and size == 256 and is_backward:
            warnings.filterwarnings("ignore", "(?s).* spills ")  # a stated limit
        binaries = [nvrtc.compile_program(program, target.capability) for program in built]
    assert len(binaries) == (3 if is_backward else 1)
    # Volta passes operands through shared memory, and large heads leave no room for the widest instruction.
    # The compiler's own notes say so; ptxas must have nothing to say.
    assert not any(binary._ptxas_notes for binary in binaries)
    if target.has(Feature.TCGEN05):
        assert not any(binary.spill_bytes for binary in binaries)
        assert any("tcgen05.mma" in binary.source for binary in binaries) or (is_backward and size > 128)


@pytest.mark.skipif(MAJOR < 13, reason="NVRTC 12 builds for Volta")
def test_nvrtc_13_says_what_builds_for_volta():
    with pytest.raises(tw.Error, match=r"(?s)NVRTC 13\.\d+ cannot compile for sm_70.*pip install .*nvrtc-cu12"):
        build_gemm(as_target(70), 0)


def test_the_table_of_targets_agrees_with_nvrtc():
    listed = [t for t in TARGETS.values() if t.first_cuda <= nvrtc.version() <= (t.last_cuda or nvrtc.version())]
    assert listed == BUILDABLE


@pytest.fixture
def pose_as(monkeypatch):
    """Has the library answer as another release would."""

    def pose_as(version, capabilities):
        monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcVersion", lambda: (0, *version))
        monkeypatch.setattr("cuda.bindings.nvrtc.nvrtcGetSupportedArchs", lambda: (0, capabilities))

    return pose_as


@pytest.mark.parametrize(
    ("version", "target", "chip", "message"),
    [
        ((12, 4), 90, 90, "Tilewright needs NVRTC 12.6 or later, and this is 12.4.*nvrtc-cu12>=12.9"),
        ((12, 6), 120, 120, "NVRTC 12.6 cannot compile for sm_120.*nvrtc-cu12>=12.9"),
        ((12, 6), 120, 90, "A program for sm_120 needs NVRTC 12.8 or later.*nvrtc-cu12>=12.9"),
        ((12, 9), 110, 110, "NVRTC 12.9 cannot compile for sm_110.*nvrtc>=13.0,"),
        ((13, 0), 101, 101, "NVRTC 13.0 cannot compile for sm_101.*nvrtc-cu12>=12.9"),
        ((13, 0), 107, 107, "NVRTC 13.0 cannot compile for sm_107.*nvrtc>=13.4,"),
        ((13, 5), 120, 130, "NVRTC 13.5 cannot compile for sm_130.*nvrtc>=13.6,"),
    ],
)
def test_an_nvrtc_that_cannot_build_names_one_that_can(pose_as, built, version, target, chip, message):
    with tw.simulate(target):
        tw.kernel(lambda: None)()
    pose_as(version, [80, 90])
    with pytest.raises(tw.Error, match=f"(?s){message}"):
        nvrtc.compile_program(built[0], chip)


@pytest.mark.parametrize("form", ["m16n8k16.row.col.f32.e4m3.e4m3.f32", "m16n8k32.row.col.f16.e5m2.e4m3.f16"])
def test_an_instruction_that_is_newer_than_nvrtc_is_named(pose_as, built, form):
    atom = atoms.get(f"mma.sync.aligned.{form}")
    with tw.simulate("sm_89"):
        atom(*(np.zeros(atom.shape(operand), atom.dtype(operand).numpy) for operand in "ab"))
    pose_as((12, 6), [89])
    with pytest.raises(tw.Error, match=rf"{form} needs NVRTC 12\.8 or later, and this is 12\.6"):
        nvrtc.compile_program(built[0], 89)


@pytest.mark.skipif(MAJOR > 12 or nvrtc.version() < (12, 9), reason="needs NVRTC 12.9")
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_block_scales_as_cuda_12_8_spells_them_give_the_same_machine_code(built, name):
    with tw.simulate("sm_100", sms=148):
        LARGE_PRODUCTS[name]()
    source = cuda_source(built[-1])
    as_older = source.replace("__CUDACC_VER_MINOR__", "8")
    newer, older = (
        nvrtc._run_compiler(built[-1], text, ["--gpu-architecture=sm_100a", "--std=c++17", "-w"])
        for text in (source, as_older)
    )
    assert as_older != source
    assert newer == older


def test_spills_are_a_warning_at_the_kernel():
    @tw.kernel
    def crowded(x):
        tile = tw.load(x.tile((256, 256), (0, 0)))
        tw.store(x.tile((256, 256), (0, 0)), tile / tile.sum())

    with pytest.warns(tw.PerformanceWarning, match=r"test_builds.py:\d+: crowded spills \d+ bytes"):
        crowded.build("sm_80", np.zeros((8, 8), np.float32))


def test_names_stay_text_in_the_generated_code(tmp_path):
    source = "def größe(int, register, é):\n    asm = int[0] + register\n    é[0] = asm\n"
    path = tmp_path / 'a "quoted" \\ name??.py'
    path.write_text(source, encoding="utf-8")
    names = {}
    exec(compile(source, str(path), "exec"), names)
    binary = tw.kernel(names["größe"]).build("sm_80", np.zeros(1), 2, np.zeros(1))
    assert binary.source.isascii()
    assert "#line 2" in binary.source
    assert "asm_1" in binary.source


def test_bad_inline_ptx_is_reported_at_its_line():
    with pytest.raises(tw.Error, match=r"(?s)test_builds.py:\d+: NVRTC could not compile.*ptxas.*error"):
        tw.kernel(lambda: tw.ptx("no.such.instruction;")).build("sm_80")
