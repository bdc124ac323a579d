"""Records what a GPU's tensor cores give for hard cases, and compares a recording with the simulator.

    python tools/record_tensor_cores.py record tests/data/h100.npz
    python tools/record_tensor_cores.py compare tests/data/h100.npz

A recording holds `NAME/a`, `NAME/b`, `NAME/c` and `NAME/d` for each atom: batches of matrices, as bit patterns.
"""

import argparse
import sys

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright import atoms
from tilewright.cuda import driver
from tilewright.targets import nearest_target

ROWS = 8  # of A, C and D that are kept, for a small file: all rows round alike


def float_cases(rng, shapes, types):
    """Yields (a, b, c) in float64, once for each way to trouble an adder."""
    a, b, c = shapes
    info_a, info_b, info_c = infos = [ml_dtypes.finfo(dtype) for dtype in types]
    depth = a[1]

    def around(shape, exponent, spread):
        exponents = exponent + rng.integers(-spread, spread + 1, shape)
        return np.ldexp(rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape), exponents)

    def sprinkled(values, others, share):
        return np.where(rng.random(values.shape) < share, rng.choice(others, values.shape), values)

    def with_zeros(values, share):
        return sprinkled(values, [0.0, -0.0], share)

    def factors_of(exponent, spread):
        """Factors whose products lie near 2**exponent, as far as their types reach."""
        return [
            around(shape, np.clip(exponent // 2, info.minexp, info.maxexp - 1 - spread), spread)
            for shape, info in ((a, info_a), (b, info_b))
        ]

    yield [rng.standard_normal(shape) for shape in shapes]
    # Terms far apart, of which the small ones are cut.
    yield around(a, 0, 7), around(b, 0, 7), around(c, 0, 14)
    # NaN, infinities and the extremes, few enough that most sums meet only one or two.
    yield [
        sprinkled(
            with_zeros(rng.standard_normal(shape), 0.2),
            [np.nan, np.inf, -np.inf, np.inf, -np.inf, float(info.max), -float(info.smallest_subnormal)],
            0.15 if operand == "c" else 0.5 / depth,
        )
        for operand, shape, info in zip("abc", shapes, infos, strict=True)
    ]
    # Subnormal factors, in A and then in B.
    small_a, small_b = (info.minexp - info.nmant // 2 for info in (info_a, info_b))
    yield around(a, small_a, info_a.nmant // 2 + 1), around(b, 3, 3), with_zeros(around(c, small_a, 6), 0.5)
    yield around(a, 3, 3), around(b, small_b, info_b.nmant // 2 + 1), with_zeros(around(c, small_b, 6), 0.5)
    # Sums that are subnormal, or vanish.
    tiny = info_c.minexp - rng.integers(0, info_c.nmant + 4)
    yield *factors_of(tiny, 4), with_zeros(around(c, info_c.minexp - info_c.nmant // 2, info_c.nmant // 2), 0.5)
    # Sums that overflow, or nearly.
    yield *factors_of(info_c.maxexp - 4, 1), around(c, info_c.maxexp - 2, 1)
    # Zeros of either sign beside large and small factors; some rows give nothing but -0.
    x, y = with_zeros(factors_of(tiny - 6, 2)[0], 0.8), np.abs(with_zeros(around(b, 0, 7), 0.3))
    x[::4], y[:, ::2] = -0.0, np.abs(factors_of(tiny - 6, 2)[1][:, ::2])
    yield x, y, with_zeros(around(c, info_c.minexp, 8), 0.8)
    # Products that cancel in pairs, but for a few, leaving what the adder kept of the rest.
    x, y, order = around(a, 0, 5), around(b, 0, 2), rng.permutation(depth)
    x[:, 1::2], y[1::2] = with_zeros(-x[:, ::2], 0.5 / depth), y[::2]
    yield x[:, order], y[order], with_zeros(around(c, -6, 8), 0.3)


def with_nans(rng, values, share):
    """Sets every bit of some exponents, and shortens those fractions. Gives e4m3 its largest numbers too."""
    info, pattern = ml_dtypes.finfo(values.dtype), bits(values)
    fraction = (pattern & (1 << info.nmant) - 1) >> rng.choice([0, 0, info.nmant // 2], values.shape).astype(
        pattern.dtype
    )
    nans = (pattern >> info.nmant | (1 << info.nexp) - 1) << info.nmant | fraction
    return np.where(rng.random(values.shape) < share, nans, pattern).view(values.dtype)


def cases(rng, atom):
    """Yields (a, b, c), each in its own type."""
    shapes = (ROWS, atom.k), (atom.k, atom.n), (ROWS, atom.n)
    types = [atom.dtype(operand).numpy for operand in "abc"]

    def any_bits():
        return [
            np.frombuffer(rng.bytes(np.prod(s) * t.itemsize), t).reshape(s) for s, t in zip(shapes, types, strict=True)
        ]

    yield any_bits()
    if atom.dtype("a").is_float:
        for case in float_cases(rng, shapes, types):
            yield [values.astype(dtype) for values, dtype in zip(case, types, strict=True)]
        # NaNs of every sign and payload, quiet and signalling, that meet each other.
        yield [with_nans(rng, values, 1.2 / atom.k) for values in any_bits()]
    else:
        # So near the ends of int32 that a partial sum may pass one while the whole does not.
        margin = rng.integers(0, 2 ** rng.integers(12, 20, shapes[2]))
        yield (
            *any_bits()[:2],
            np.where(rng.random(shapes[2]) < 0.5, 2**31 - 1 - margin, margin - 2**31).astype(np.int32),
        )


def bits(array):
    return array.view(f"u{array.itemsize}")


def padded(atom, operand, recorded):
    whole = np.zeros((len(recorded), *atom.shape(operand)), recorded.dtype)
    whole[:, : recorded.shape[1]] = recorded
    return whole.view(atom.dtype(operand).numpy)


def record(path, repeats, seed):
    import torch

    def on_gpu(array):
        return torch.from_numpy(array.view(np.uint8)).cuda().view(getattr(torch, array.dtype.name))

    target = nearest_target(driver.device(0).capability).name
    recording = {"target": target, "gpu": torch.cuda.get_device_name()}
    rng = np.random.default_rng(seed)
    for atom in map(atoms.get, atoms.names(target)):
        if atom.n > 8:
            continue  # a wider wgmma only has more columns
        with np.errstate(all="ignore"):
            batch = [case for _ in range(repeats) for case in cases(rng, atom)]
        operands = {name: bits(np.stack(each)) for name, each in zip("abc", zip(*batch, strict=True), strict=True)}
        d = atom(*(on_gpu(padded(atom, name, values)) for name, values in operands.items()))
        operands["d"] = bits(d.view(torch.uint8).cpu().numpy().view(atom.dtype("d").numpy))[:, :ROWS]
        recording |= {f"{atom.name}/{name}": values for name, values in operands.items()}
    np.savez_compressed(path, **recording)
    print(f"Recorded {len(recording) // 4} atoms on {recording['gpu']}.")


def compare(path):
    """Returns how many results differ."""
    recording, total, wrong = np.load(path), 0, 0
    for atom in (atoms.get(key.removesuffix("/d")) for key in recording if key.endswith("/d")):
        with tw.simulate(str(recording["target"])):
            d = atom(*(padded(atom, name, recording[f"{atom.name}/{name}"]) for name in "abc"))
        differs = bits(d)[:, :ROWS] != recording[f"{atom.name}/d"]
        total, wrong = total + differs.size, wrong + int(differs.sum())
        if differs.any():
            print(f"{atom.name}: {differs.sum():,} of {differs.size:,} results differ")
    print(f"{total - wrong:,} of {total:,} results equal those of the {recording['gpu']} bit for bit.")
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file")
    parser.add_argument("--repeats", type=int, default=1, help="matrices to record of each kind")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.action == "record":
        record(arguments.file, arguments.repeats, arguments.seed)
    elif compare(arguments.file):
        sys.exit(1)


if __name__ == "__main__":
    main()
