"""gated_delta_rule against fla, with a decay for each head and with one for each channel."""

from tilewright.kernels.delta_rule.op import gated_delta_rule
from tilewright.kernels.delta_rule.reference import recurrence
from tilewright.kernels.linear_attention.against_fla import Layer, both_passes_of

_GATED = Layer("`gated_delta_rule`", gated_delta_rule, recurrence, "gated_delta_rule", has_beta=True)
LAYERS = {
    "gated_delta_rule": _GATED,
    "kda": _GATED._replace(title="`gated_delta_rule` as KDA", rival="kda", decays_by_channel=True),
}
BENCHMARKS = both_passes_of(LAYERS)
