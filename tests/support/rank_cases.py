"""What one rank checks. The same cases run on simulated devices, over gloo, and on a GPU that the ranks share."""

from dataclasses import dataclass
from functools import partial

import torch
from attentions import assert_close, formula

from tilewright import distributed
from tilewright.kernels.moe.reference import exact_moe


@dataclass(frozen=True)
class Rank:
    number: int
    count: int
    device: str = "cpu"

    def size(self, small, large):
        return large if self.device == "cuda" else small

    def data(self, *shape, dtype=torch.float16, seed=0):
        """Every rank's, on the CPU."""
        generator = torch.Generator().manual_seed(seed)
        return (torch.randn(self.count, *shape, generator=generator) * (1 if dtype.is_floating_point else 50)).to(dtype)

    def own(self, every, *, scrambled=False):
        """`scrambled` gives the odd ranks another order in memory, and no alignment."""
        x = every[self.number].to(self.device, copy=True)
        if scrambled and self.number % 2 and x.ndim > 1:
            x = x.new_empty(x.numel() + 1)[1:].view(x.mT.shape).mT.copy_(x)
        return x


def assert_near(found, exact, roundings=1):
    assert found.shape == exact.shape
    if not found.dtype.is_floating_point:
        return torch.testing.assert_close(found.cpu(), exact.to(found.dtype))
    eps, scale = torch.finfo(found.dtype).eps * roundings, float(exact.abs().max()) if exact.numel() else 0
    return torch.testing.assert_close(found.cpu().double(), exact.double(), rtol=eps, atol=eps * scale)


REDUCED = {"sum": lambda x: x.double().sum(0), "min": lambda x: x.amin(0), "max": lambda x: x.amax(0)}


def all_reduce(rank, dtype=torch.bfloat16, op="sum"):
    for seed, shape in enumerate([(3, 37), (rank.size(20_003, 3_000_001),), (5, 7)]):
        x = rank.data(*shape, dtype=dtype, seed=seed)
        assert_near(distributed.all_reduce(rank.own(x, scrambled=True), op), REDUCED[op](x), rank.count)


def all_gather(rank, dtype=torch.float16):
    for seed, dim in enumerate((0, -1)):
        x = rank.data(2, rank.size(19, 1019), 131, dtype=dtype, seed=seed)
        assert torch.equal(distributed.all_gather(rank.own(x, scrambled=True), dim).cpu(), torch.cat([*x], dim))


def reduce_scatter(rank, dtype=torch.float32, op="sum"):
    for dim in (0, 1):
        x = rank.data(rank.count * 3, rank.count * rank.size(5, 1005), 13, dtype=dtype, seed=dim)
        exact = REDUCED[op](x).chunk(rank.count, dim)[rank.number]
        assert_near(distributed.reduce_scatter(rank.own(x, scrambled=True), dim, op=op), exact, rank.count)


def all_to_all(rank, dtype=torch.int8):
    for seed, (split, join) in enumerate([(0, 0), (2, 1)]):
        x = rank.data(rank.count, rank.size(3, 503), rank.count * 3, 21, dtype=dtype, seed=seed)
        exact = torch.cat([each.chunk(rank.count, split)[rank.number] for each in x], join)
        assert torch.equal(distributed.all_to_all(rank.own(x, scrambled=True), split, join).cpu(), exact)


PRODUCTS = {
    "all_gather_matmul": lambda a, b: a.flatten(0, 1) @ b,
    "matmul_reduce_scatter": lambda a, b: (a @ b).sum(0).unflatten(0, (len(a), -1)),
    "matmul_all_reduce": lambda a, b: (a @ b).sum(0).expand(len(a), -1, -1),
}


def product(rank, name, dtype=torch.float16, *, gradients=False, calls=2, sizes=None):
    """Each rank's loss is its result times random numbers, and the whole loss is their sum."""
    m, n, k = sizes or (rank.size(67, 520), rank.size(72, 4100), rank.size(44, 1000))
    m *= rank.count if name == "matmul_reduce_scatter" else 1
    roundings = 2 * rank.count + (k**0.5 if dtype.itemsize > 2 else 0)  # a wide type is summed in itself
    for seed in range(0, 3 * calls, 3):
        a, b = rank.data(m, k, dtype=dtype, seed=seed), rank.data(k, n, dtype=dtype, seed=seed + 1)
        own = [rank.own(x, scrambled=seed > 0).requires_grad_(gradients) for x in (a, b)]
        wide = [x.to(rank.device).double().requires_grad_(gradients) for x in (a, b)]
        found, exact = getattr(distributed, name)(*own), PRODUCTS[name](*wide)
        assert_near(found.detach(), exact[rank.number].detach().cpu(), roundings)
        if gradients:
            d_out = rank.data(*found.shape, dtype=dtype, seed=seed + 2)
            exact = torch.autograd.grad(exact, wide, d_out.to(rank.device).double())
            for ours, right in zip(torch.autograd.grad(found, own, rank.own(d_out)), exact, strict=True):
                assert_near(ours, right[rank.number].cpu(), roundings)


def attention(rank, name, dtype=torch.float16, *, gradients=False, calls=2, sizes=(24, 40), **options):
    tokens, is_ring = rank.size(21, 300), name == "ring_attention"
    key_heads = 1 if is_ring else rank.count
    heads = key_heads * (2 if options.get("enable_gqa") else 1)

    def whole(shards):
        return (shards.movedim(0, 3) if options.get("striped") else shards.movedim(0, 2)).flatten(2, 3)

    shapes = (heads, sizes[0]), (key_heads, sizes[0]), (key_heads, sizes[1]), (heads, sizes[1])
    for seed in range(0, 4 * calls, 4):
        *inputs, d_out = (
            rank.data(rank.size(1, 2), count, tokens, size, dtype=dtype, seed=seed + number)
            for number, (count, size) in enumerate(shapes)
        )
        own, wide = (
            [rank.own(x).requires_grad_(gradients) for x in inputs],
            [x.double().requires_grad_() for x in inputs],
        )
        found, exact = getattr(distributed, name)(*own, **options), formula(*map(whole, wide), **options)[0]
        mine = whole(torch.arange(rank.count).view(-1, 1, 1, 1).expand(-1, 1, 1, tokens))[0, 0] == rank.number
        assert_close("out", found.detach().cpu(), exact.detach()[:, :, mine], dtype)
        if gradients:
            exact = torch.autograd.grad(exact, wide, whole(d_out).double())
            for letter, ours, right in zip("qkv", torch.autograd.grad(found, own, rank.own(d_out)), exact, strict=True):
                assert_close(letter, ours.cpu(), right[rank.number], dtype)


def collective_gradients(rank):
    pairs = [
        (distributed.all_reduce, lambda x: x.sum(0).expand(x.shape)),
        (partial(distributed.all_gather, dim=1), lambda x: torch.cat([*x], 1).expand(len(x), -1, -1)),
        (distributed.reduce_scatter, lambda x: torch.stack(x.sum(0).chunk(len(x)))),
        (
            partial(distributed.all_to_all, concat_dim=1),
            lambda x: torch.stack(torch.cat([*x], 1).chunk(len(x))),
        ),
    ]
    for ours, stock in pairs:
        x = rank.data(2 * rank.count, 9, dtype=torch.float32)
        own, exact = rank.own(x).requires_grad_(), stock(x.requires_grad_())
        d_out = rank.data(*exact.shape[1:], dtype=torch.float32, seed=1)
        (found,), (right,) = torch.autograd.grad(ours(own), own, rank.own(d_out)), torch.autograd.grad(exact, x, d_out)
        assert_near(found, right[rank.number], rank.count)


def moe(rank, gradients=False, **settings):
    """In the second call no token wants the last rank's experts, and the first rank has only padding."""
    (hidden, inner), each = rank.size((36, 16), (520, 264)), 2
    for seed, tokens in enumerate(rank.size((5,) if gradients else (5, 11), (9, 700))):
        shapes = {"x": (tokens, hidden), "weights": (tokens, 3)}
        shapes |= {"w_up": (each, 2 * inner, hidden), "w_down": (each, hidden, inner)}
        shapes |= {"bias_up": (each, 2 * inner), "bias_down": (each, hidden)} if settings else {}
        every = {name: rank.data(*shape, seed=seed + i) / 4 for i, (name, shape) in enumerate(shapes.items())}
        experts = rank.data(tokens, 3, dtype=torch.int64, seed=seed) % ((rank.count - seed) * each + 1) - 1
        experts[:seed] = -1
        own = {name: rank.own(x, scrambled=name == "x").requires_grad_(gradients) for name, x in every.items()}
        whole = {name: x.flatten(0, 1).double().requires_grad_() for name, x in every.items()}
        found = [distributed.moe(**own, experts=rank.own(experts), **settings)]
        exact = [exact_moe(**whole, experts=experts.flatten(0, 1), **settings)]
        if gradients:
            d_out = rank.data(tokens, hidden, seed=9)
            found += torch.autograd.grad(found, [*own.values()], rank.own(d_out))
            exact += torch.autograd.grad(exact, [*whole.values()], d_out.flatten(0, 1).double())
        for ours, right in zip(found, exact, strict=True):
            assert_near(ours.detach(), right.detach().chunk(rank.count)[rank.number], 3)


def one_element(rank):
    """It counts as contiguous whatever its stride, which in the gradient of a sum is 0."""
    x = torch.ones(rank.count, device=rank.device, requires_grad=True)
    assert torch.equal(torch.autograd.grad(distributed.reduce_scatter(x).sum(), x)[0], x)


def unsigned_words(rank):
    every = [2**31 * (number % 2) + number + 1 for number in range(rank.count)]
    x = torch.full((rank.count,), every[rank.number]).to(torch.uint32).to(rank.device)
    assert distributed.all_reduce(x, "max").tolist() == [max(every)] * rank.count
    assert distributed.reduce_scatter(x).tolist() == [sum(every) % 2**32]


def nothing_to_send(rank):
    new, count = partial(torch.ones, dtype=torch.float16, device=rank.device), rank.count
    assert distributed.all_reduce(new(())).item() == count
    assert distributed.all_gather(new(3, 0)).shape == (3 * count, 0)
    assert distributed.all_gather_matmul(new(0, 8), new(8, 8)).shape == (0, 8)
    assert torch.equal(distributed.matmul_reduce_scatter(new(count, 0), new(0, 5)), 0 * new(1, 5))
    q, k = new(1, 1, 4, 8).requires_grad_(), new(1, 1, 0, 8)
    out = distributed.ring_attention(q, k, k)
    assert torch.equal(out, 0 * q)
    assert torch.equal(torch.autograd.grad(out, q, out + 1)[0], 0 * q)


OPS = {
    "all_reduce": all_reduce,
    "all_gather": all_gather,
    "reduce_scatter": reduce_scatter,
    "all_to_all": all_to_all,
    **{name: partial(product, name=name) for name in PRODUCTS},
    "ring_attention": partial(attention, name="ring_attention", is_causal=True),
    "ulysses_attention": partial(attention, name="ulysses_attention", is_causal=True),
    "moe": moe,
}
_ONCE = {"gradients": True, "calls": 1}
GRADIENTS = {
    "collectives": collective_gradients,
    **{name: partial(product, name=name, dtype=torch.bfloat16, **_ONCE) for name in PRODUCTS},
    "ring": partial(attention, name="ring_attention", enable_gqa=True, sizes=(36, 20), **_ONCE),
    "ring causal": partial(attention, name="ring_attention", dtype=torch.bfloat16, is_causal=True, **_ONCE),
    "ring striped": partial(
        attention, name="ring_attention", is_causal=True, striped=True, deterministic=True, **_ONCE
    ),
    "ulysses": partial(attention, name="ulysses_attention", enable_gqa=True, window=(9, 30), scale=0.3, **_ONCE),
    "moe": partial(moe, gradients=True, activation="clamped_swiglu", interleaved=True, limit=50.0),
}
VARIANTS = {
    "all_reduce float32 max": partial(all_reduce, dtype=torch.float32, op="max"),
    "all_reduce float16 min": partial(all_reduce, dtype=torch.float16, op="min"),
    "all_reduce int64": partial(all_reduce, dtype=torch.int64),
    "all_reduce float64": partial(all_reduce, dtype=torch.float64),
    "reduce_scatter int32 min": partial(reduce_scatter, dtype=torch.int32, op="min"),
    "all_gather bool": partial(all_gather, dtype=torch.bool),
    "all_to_all float64": partial(all_to_all, dtype=torch.float64),
    "all_gather_matmul float32": partial(product, name="all_gather_matmul", dtype=torch.float32, calls=1),
    "matmul_all_reduce float64": partial(product, name="matmul_all_reduce", dtype=torch.float64, calls=1),
    "matmul_all_reduce of one row": partial(product, name="matmul_all_reduce", sizes=(1, 264, 520)),
    "nothing to send": nothing_to_send,
    "one element": one_element,
    "unsigned words": unsigned_words,
}
