"""The launches of `long_rows.py`, and the memory for the spectra between them."""

from tilewright import dtypes
from tilewright.kernels.fft_conv.configs import Config, butterfly_keywords, rows_per_task, spectrum_type
from tilewright.kernels.fft_conv.fourier import Tables
from tilewright.kernels.fft_conv.long_rows import convolve_spectra, correlate_spectra, invert_blocks, transform_blocks
from tilewright.language.core.elementwise import cdiv
from tilewright.runtime.planning import views
from tilewright.runtime.planning.plans import Plan, View
from tilewright.symbols import calculated

SPECTRA_BYTES = 2**30  # the channels go in turns, to stay within this


def plan_long_rows(
    plan: Plan, x: View, h: View, out: View, tables: Tables, config: Config, origin: int, is_adjoint: bool
) -> None:
    """`h` has `origin` blocks before zero."""
    (batch, channels, _), size = x.shape, config.size
    x_blocks, h_blocks, out_blocks = (cdiv(each.shape[2], size) for each in (x, h, out))
    # There is a window for each distance between two blocks. The one farthest back is `h`'s first two blocks.
    first = 1 if origin else 0
    windows = min(h_blocks + 1, origin + x_blocks) - first
    is_in_place = out.shape[0] == batch and out_blocks == x_blocks
    narrow = spectrum_type(x.dtype)
    kinds = [(batch, x_blocks, narrow), (h.shape[0], windows, dtypes.float32)]
    kinds += [] if is_in_place else [(1, out_blocks, narrow)]
    channel_bytes = sum(rows * blocks * dtype.size for rows, blocks, dtype in kinds) * 2 * size
    turns = int(cdiv(channels, max(SPECTRA_BYTES // channel_bytes, 1)))
    step = cdiv(channels, turns)
    scratch = [plan.scratch((rows, step, blocks, 2 * size), dtype) for rows, blocks, dtype in kinds]
    keywords = butterfly_keywords(max(x_blocks, out_blocks), holds_sums=not is_in_place)
    scale, parts = 1 / (size * keywords["radices"].points), size // keywords["radices"].width

    def as_matrices(spectra: View) -> View:
        return views.merged(views.split(spectra, 3, 2 * config.shape[1]), 2)

    for turn in range(turns):
        start, count = turn * step, min(step, channels - turn * step)
        spectra = [views.narrowed(each, 1, 0, count) for each in scratch]
        for source, target, block, has_before in ((h, spectra[1], first, True), (x, spectra[0], 0, False)):
            operands = views.narrowed(source, 1, start, count), as_matrices(target), tables, block
            plan.launch(transform_blocks, *operands, has_before=has_before, **config.keywords())
        if is_in_place:
            rows = calculated(rows_per_task, batch, count * parts, plan.place.sms * keywords["blocks_per_sm"])
            plan.launch(convolve_spectra, *spectra, origin - first, rows, scale, is_adjoint=is_adjoint, **keywords)
        else:
            plan.launch(correlate_spectra, *spectra, origin - first, scale, **keywords)
        sums = as_matrices(spectra[0 if is_in_place else 2])
        plan.launch(invert_blocks, sums, views.narrowed(out, 1, start, count), tables, **config.keywords())
