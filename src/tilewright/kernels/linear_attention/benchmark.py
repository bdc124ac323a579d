"""linear_attention against fla, with a decay for each head and with one for each channel."""

from tilewright.kernels.linear_attention.against_fla import Layer, both_passes_of
from tilewright.kernels.linear_attention.op import linear_attention
from tilewright.kernels.linear_attention.reference import recurrence

_SHAPES = (8, 4096, 32, 64), (8, 4096, 16, 128), (1, 16384, 8, 128)
LAYERS = {
    "linear_attention": Layer("`linear_attention`", linear_attention, recurrence, "simple_gla", _SHAPES),
    "gla": Layer("`linear_attention` as GLA", linear_attention, recurrence, "gla", decays_by_channel=True),
}
BENCHMARKS = both_passes_of(LAYERS)
