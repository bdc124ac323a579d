"""Ring attention's launches: one of the attention kernel for each rank's keys, which meanwhile go on to the next."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from tilewright import dtypes
from tilewright.distributed.calls import Call, described, senders_for
from tilewright.distributed.groups import Group
from tilewright.distributed.kernels.ring_send import Move, RingSend, beside_a_send, send_alone
from tilewright.errors import InvalidTypeError, InvalidValueError
from tilewright.kernels.attention.backward_plans import BackwardPass
from tilewright.kernels.attention.calls import Attention, with_safe_scale
from tilewright.kernels.attention.checks import Settings, checked_sizes
from tilewright.kernels.attention.forward_plans import plan_forward
from tilewright.kernels.attention.op import named
from tilewright.kernels.attention.row_passes import merge_two
from tilewright.kernels.attention.shapes import checked_call, statistics_last
from tilewright.kernels.common.powers_of_two import power_of_two
from tilewright.kernels.common.repacking import fill
from tilewright.kernels.gemm.configs import Arithmetic, peak_rate
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.runtime.planning.specs import TensorSpec

_LARGEST_HEAD = 256  # wider values take several launches, and each would send
_MERGED_ELEMENTS = 4096
_SHARE_OF_PEAK = 0.6  # that attention reaches


class Ring:
    """A checked call."""

    def __init__(
        self, given: dict[str, Any], is_causal: Any, scale: Any, enable_gqa: Any, striped: Any, deterministic: Any
    ) -> None:
        self.q, self.k, self.v = q, k, v = given["q"], given["k"], given["v"]
        self._name = "ring_attention's gradient" if "d_out" in given else "ring_attention"
        self.settings = Settings(is_causal=is_causal, scale=scale, enable_gqa=enable_gqa, deterministic=deterministic)
        self.sizes, self.striped = checked_sizes(named(q, k, v), self.settings), striped
        shapes = f"`q` has shape {q.shape}, `k` {k.shape} and `v` {v.shape}"
        if q.dtype.size != 2:
            raise InvalidTypeError(f"ring_attention takes float16 or bfloat16, not {q.dtype}.")
        if max(q.shape[-1], v.shape[-1]) > _LARGEST_HEAD:
            raise InvalidValueError(f"ring_attention takes heads of up to {_LARGEST_HEAD}; {shapes}.")
        if not isinstance(striped, bool):
            raise InvalidTypeError(f"striped is True or False, not {striped!r}.")
        if any(
            len(x.shape) != 4 or x.shape != self.sizes.shape(name, x.shape[-1])
            for name, x in zip("qkv", (q, k, v), strict=True)
        ):
            raise InvalidValueError(
                f"ring_attention takes [batch, heads, tokens, size], with no broadcasting; {shapes}."
            )
        if is_causal and q.shape[2] != k.shape[2]:
            raise InvalidValueError(f"A causal ring_attention needs as many queries as keys; {shapes}.")

    def described(self) -> str:
        settings = {name: getattr(self.settings, name) for name in ("is_causal", "scale")}
        return described(self._name, {"q": self.q, "k": self.k, "v": self.v}, **settings, striped=self.striped)

    def forward_specs(self) -> list[TensorSpec]:
        rows = self.q.shape[:3]
        return [TensorSpec((*rows, self.v.shape[3]), self.q.dtype), TensorSpec((3, *rows), dtypes.float32)]

    def backward_specs(self) -> list[TensorSpec]:
        return [TensorSpec(x.shape, x.dtype) for x in (self.q, self.k, self.v)]

    def own_call(self, plan: Plan) -> Attention:
        return with_safe_scale(checked_call(plan, named(self.q, self.k, self.v), self.settings, self.sizes))

    def visits(self, own: Attention, group: Group) -> Iterator[tuple[int, Attention]]:
        """Whose keys this rank has at each step, and the call with what its queries may see of them."""
        for hop in range(group.size):
            source, right = (group.rank - hop) % group.size, None
            if self.settings.is_causal and self.striped:
                right = 0 if source <= group.rank else -1
            elif self.settings.is_causal:
                right = self.k.shape[2] * ((source < group.rank) - (source > group.rank))
            yield source, replace(own, rules=own.rules._replace(right=right))


class _Carrier:
    """Each rank has two places for keys and values, and for the sums of their gradients: one is read as one fills."""

    def __init__(self, plan: Plan, group: Group, ring: Ring, *, with_sums: bool) -> None:
        self._plan, self._group, self.call = plan, group, Call(plan, group, ring.described())
        own, types = (ring.k, ring.v), (ring.k.dtype, dtypes.float32)[: 1 + with_sums]
        room = self.call.room(*(((2, *x.shape), dtype) for dtype in types for x in own))
        self._places, self.sums = (
            [
                [replace(views.indexed(x, turn), shape=like.shape) for x, like in zip(pair, own, strict=False)]
                for turn in (0, 1)
            ]
            for pair in (room[:2], room[2:])
        )
        sent = sum(prod(x.shape) * dtype.size for dtype in types for x in own)
        products = prod(ring.q.shape[:3]) * ring.k.shape[2] * (ring.q.shape[3] + ring.v.shape[3])
        products *= (2.5 if with_sums else 1) * (0.5 if ring.settings.is_causal and ring.striped else 1)
        rate = _SHARE_OF_PEAK * peak_rate(plan.place.target, ring.q.dtype, Arithmetic.PLAIN)
        self._senders = senders_for(sent, products / rate, group.sms)
        # Its own keys go through the same places, so that every step is the same kernel.
        self.pass_on([Move._make((to, (x,), 1)) for to, x in zip(self._places[0], own, strict=True)], hops=0)

    def _send(self, moves: list[Move], hops: int) -> RingSend:
        receiver = (self._group.rank + hops) % self._group.size
        return RingSend._make((self.call.signals, self.call.key, receiver, tuple(moves)))

    def pass_on(self, moves: list[Move], hops: int = 1) -> None:
        self._plan.launch(send_alone, self._send(moves, hops), grid=self._group.sms)

    def step(self, hop: int, call: Attention, moves: list[Move]) -> Attention:
        here, there, goes_on = self._places[hop % 2], self._places[1 - hop % 2], int(hop < self._group.size - 1)
        moves = [*(Move._make((to, (x,), goes_on)) for to, x in zip(there, here, strict=True)), *moves]
        return replace(call, k=here[0], v=here[1], launch=partial(self._launch_beside, self._send(moves, 1)))

    def _launch_beside(
        self, send: RingSend, kernel: Any, /, *arguments: Any, warps: int, blocks_per_sm: int, **constants: Any
    ) -> None:
        how = {"kernel": partial(kernel.__wrapped__, **constants), "warps": warps, "blocks_per_sm": blocks_per_sm}
        self._plan.launch(beside_a_send, arguments, send, senders=self._senders, **how)


def _from_gathered(given: dict[str, Any], source: int, call: Attention) -> Attention:
    return replace(call, k=views.indexed(given["all_k"], source), v=views.indexed(given["all_v"], source))


def _meets_if_empty(plan: Plan, group: Group, ring: Ring) -> bool:
    """Whether there are no queries or no keys. The ranks then have nothing to pass on, and only meet."""
    if (is_empty := 0 in (*ring.q.shape, *ring.k.shape)) and not group.why_no_peers:
        Call(plan, group, ring.described()).meet()
    return is_empty


def plan_ring(plan: Plan, given: dict[str, Any], group: Group, settings: tuple[Any, ...]) -> None:
    ring = Ring(given, *settings)
    out, statistics = (plan.result(*spec) for spec in ring.forward_specs())
    own, statistics = ring.own_call(plan), statistics_last(plan, statistics, ring.sizes)
    if _meets_if_empty(plan, group, ring) or group.size == 1:
        return plan_forward(plan, own, out, statistics)
    carrier = None if group.why_no_peers else _Carrier(plan, group, ring, with_sums=False)
    so_far, part = (plan.scratch(out.shape, dtypes.float32) for _ in range(2))
    part_statistics = statistics_last(plan, plan.scratch(*ring.forward_specs()[1]), ring.sizes)
    width = max(power_of_two(out.shape[3]), 16)
    for hop, (source, call) in enumerate(ring.visits(own, group)):
        call = carrier.step(hop, call, []) if carrier else _from_gathered(given, source, call)
        plan_forward(plan, call, *((part, part_statistics) if hop else (so_far, statistics)))
        if hop:
            tensors = so_far, statistics, part, part_statistics, out if hop == group.size - 1 else so_far
            plan.launch(merge_two, *tensors, own.exponent, m=_MERGED_ELEMENTS // width, width=width)
    return None


def plan_ring_gradients(plan: Plan, given: dict[str, Any], group: Group, settings: tuple[Any, ...]) -> None:
    """In the fallback, the keys' and values' gradients have a first axis for the ranks, and are yet to be summed."""
    ring, is_gathered = Ring(given, *settings), bool(group.why_no_peers)
    d_q = plan.result(ring.q.shape, ring.q.dtype)
    d_kv = [plan.result((group.size,) * is_gathered + x.shape, x.dtype) for x in (ring.k, ring.v)]
    own = ring.own_call(plan)
    results = given["out"], statistics_last(plan, given["statistics"], ring.sizes), given["d_out"], None
    if _meets_if_empty(plan, group, ring):
        for gradient in (d_q, *d_kv):
            fill(plan, gradient)
        return
    backward = BackwardPass(plan, own, *results)
    if is_gathered:
        for source, call in ring.visits(own, group):
            backward.add(_from_gathered(given, source, call), *(views.indexed(each, source) for each in d_kv))
    else:
        _pass_gradients_round(plan, group, ring, own, backward, d_kv)
    backward.finish(d_q)


def _pass_gradients_round(
    plan: Plan, group: Group, ring: Ring, own: Attention, backward: BackwardPass, d_kv: list[View]
) -> None:
    """The sums follow one step behind their keys, and so reach their owner one step after the last."""
    carrier = _Carrier(plan, group, ring, with_sums=True)
    parts = [d_kv, [plan.scratch(each.shape, each.dtype) for each in d_kv]]

    def sums_after(hop: int) -> list[Move]:
        terms = zip(parts[hop % 2], carrier.sums[hop % 2], strict=True)
        return [
            Move._make((to, pair, min(hop + 1, 2))) for to, pair in zip(carrier.sums[1 - hop % 2], terms, strict=True)
        ]

    for hop, (_, call) in enumerate(ring.visits(own, group)):
        backward.add(carrier.step(hop, call, sums_after(hop - 1)), *parts[hop % 2])
    carrier.pass_on(sums_after(group.size - 1))
    carrier.call.meet()
    for sums, gradient in zip(carrier.sums[group.size % 2], d_kv, strict=True):
        fill(plan, gradient, sums)
