"""The calls whose kernels `precompile` builds."""

from tilewright.kernels.syrk.op import syrk

REHEARSALS = {"syrk": lambda usage: [syrk(usage.learnt(256, 256))]}
