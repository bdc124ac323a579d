"""Tells torch's FLOP counter about an operator. It is imported only here, since it may load Triton."""

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def register(operator: Any, formula: Callable[..., Any]) -> None:
    from torch.utils.flop_counter import register_flop_formula

    register_flop_formula(operator.overloadpacket, get_raw=True)(formula)


def tell_active_counters(operator: Any) -> None:
    """Each copied the formulas when it was made, and an operator is registered only on its first call."""
    from torch.utils.flop_counter import FlopCounterMode, flop_registry

    for mode in _get_current_dispatch_mode_stack():
        if isinstance(counter := getattr(mode, "counter", None), FlopCounterMode):
            counter.flop_registry.setdefault(operator.overloadpacket, flop_registry[operator.overloadpacket])
