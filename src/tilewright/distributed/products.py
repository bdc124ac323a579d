"""Products with a collective before or after them, as tensor parallelism has them."""

from types import SimpleNamespace
from typing import Any

from tilewright import ops
from tilewright.distributed import fallback
from tilewright.distributed.calls import described
from tilewright.distributed.collectives import GATHER_ROWS, SCATTER_ROWS, SUM, exchange
from tilewright.distributed.lookup import group_for, name_of, size_of
from tilewright.distributed.product_plans import GATHER, REDUCE, SCATTER, checked_result, plan_product
from tilewright.kernels.gemm.gradients import matmul_backward
from tilewright.runtime import arrays
from tilewright.runtime.op import op
from tilewright.runtime.planning.arguments import without_data


def all_gather_matmul(a: Any, b: Any, *, group: Any = None) -> Any:
    """`all_gather(a) @ b` in one launch, for `a` of `[rows, ..., k]` and `b` of `[k, n]`, of one float type."""
    return product(a, b, GATHER, name_of(group))


def matmul_reduce_scatter(a: Any, b: Any, *, group: Any = None) -> Any:
    """`reduce_scatter(a @ b)` in one launch, for `a` of `[rows, ..., k]` and `b` of `[k, n]`, of one float type."""
    return product(a, b, SCATTER, name_of(group))


def matmul_all_reduce(a: Any, b: Any, *, group: Any = None) -> Any:
    """`all_reduce(a @ b)` in one launch, for `a` of `[rows, ..., k]` and `b` of `[k, n]`. All get the same bits."""
    return product(a, b, REDUCE, name_of(group))


def _gradients(saved: Any, wanted: Any, gradient: Any) -> dict[str, Any]:
    a, b, group = saved.a, saved.b, saved.group

    def local(a: Any, gradient: Any, *, of_a: bool) -> dict[str, Any]:
        operands = SimpleNamespace(a=a, b=b, activation=None, precision="ieee", batch_invariant=False)
        return matmul_backward(operands, SimpleNamespace(a=of_a, b=wanted.b, bias=False), gradient)

    if saved.name == GATHER:
        found = {"a": product(gradient, b.mT, SCATTER, group)} if wanted.a else {}
        return found | (local(exchange(a, GATHER_ROWS, group), gradient, of_a=False) if wanted.b else {})
    if saved.name == SCATTER and not wanted.b:
        return {"a": product(gradient, b.mT, GATHER, group)}
    return local(a, exchange(gradient, GATHER_ROWS if saved.name == SCATTER else SUM, group), of_a=wanted.a)


def _fake(a: Any, b: Any, name: str, group: str | None) -> Any:
    given = without_data({"a": a, "b": b})
    return arrays.empty(a, checked_result(name, given, size_of(group)), given["a"].dtype)


def _flops(result: Any, a: Any, b: Any, name: str, **_: Any) -> Any:
    """This rank's."""
    return 2 * result.numel() * b.shape[0] if name == GATHER else 2 * a.numel() * b.shape[1]


@op(backward=_gradients, autocast={"a": "low", "b": "low"}, fake=_fake, flops=_flops, name="distributed_matmul")
def product(a: Any, b: Any, name: str, group: str | None) -> Any:
    ranks, given = group_for(group, a), {"a": a, "b": b}
    if not ranks.why_no_peers:
        return ranks.run(name, plan_product, given, name)[0]
    checked_result(name, without_data(given), ranks.size)
    fallback.agree(ranks, a, described(name, given))
    if name == GATHER:
        return ops.matmul(exchange(a, GATHER_ROWS, group), b)
    return exchange(ops.matmul(a, b), SCATTER_ROWS if name == SCATTER else SUM, group)
