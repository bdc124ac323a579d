"""What `accelerate` replaced, and what it left."""

from collections import defaultdict
from dataclasses import dataclass, field

_NAMES_SHOWN = 2


@dataclass
class Report:
    """Modules go by their names in `named_modules`, so the model itself is ""."""

    replaced: dict[str, list[str]] = field(default_factory=dict)
    """For each part, such as "norms", the modules in which it is now ours."""
    left: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each part, the modules in which it is not, each with the reason."""

    def __str__(self) -> str:
        counts = (part if len(names) == 1 else f"{part} ({len(names)})" for part, names in self.replaced.items())
        lines = [f"Tilewright replaced: {', '.join(counts) or 'nothing'}."]
        for part, reasons in self.left.items():
            by_reason = defaultdict(list)
            for name, reason in reasons.items():
                by_reason[reason].append(name or "the model")
            lines += [f"  It left {part} in {_listed(names)}: {reason}." for reason, names in by_reason.items()]
        return "\n".join(lines)


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
