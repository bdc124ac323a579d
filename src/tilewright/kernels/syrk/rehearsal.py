"""The calls whose kernels `precompile` builds."""

from tilewright.kernels.syrk.op import syrk

REHEARSALS = {"syrk": lambda usage: [syrk(usage.learnt(rows, 256)) for rows in (1, 255, 256)]}
