"""A convolution as an implicit GEMM, with the channels last: a row for each output pixel, a column for each filter.

The matrix of patches is never written. Each tap of the filters gathers its pixels straight from the images, by a
table that depends only on the sizes. On a GPU this checks and times that against torch; without one it checks small
images in the simulator.
"""

from contextlib import nullcontext
from functools import cache

import torch
from timing import print_times
from torch.nn import functional

import tilewright as tw


@tw.kernel(warps=8)
def convolve(pixels, filters, sources, out, *, m=128, n=256, k=64):
    taps, steps_per_tap = filters.shape[1], tw.cdiv(filters.shape[2], k)
    for i, j in tw.tasks(out.grid(m, n)):

        def operands(step):
            tap, part = divmod(step, steps_per_tap)
            return pixels[sources[tap]].tile((m, k), (i, part)), filters[:, tap].tile((n, k), (j, part))

        total = tw.accumulator((m, n))
        for a, b in tw.stream(operands, taps * steps_per_tap):
            tw.mma(total, a, b.T)
        tw.store(out.tile((m, n), (i, j)), total.astype(out.dtype))


@cache
def source_pixels(images_shape, window, stride, padding, device):
    """[tap, image, y, x]: the number of the pixel that each tap reads. In the padding it is -1, which gathers zeros."""
    numbers = torch.arange(images_shape.numel(), dtype=torch.int32, device=device).view(images_shape)
    windows = functional.pad(numbers, [padding] * 4, value=-1).unfold(1, window[0], stride).unfold(2, window[1], stride)
    return windows.flatten(3).movedim(3, 0).contiguous()


def conv2d(images, filters, stride=1, padding=0):
    """[image, y, x, channel] and [filter, y, x, channel] give [image, y, x, filter]."""
    sources = source_pixels(images.shape[:3], filters.shape[1:3], stride, padding, images.device)
    out = images.new_empty(*sources.shape[1:], len(filters))
    convolve(images.flatten(0, 2), filters.flatten(1, 2), sources.flatten(1), out.flatten(0, 2))
    return out


def in_torch(images, filters, stride, padding):
    return functional.conv2d(images.movedim(3, 1), filters.movedim(3, 1), None, stride, padding).movedim(1, 3)


def check(device, images_shape, filters_shape, stride, padding):
    """Gives the error, and the two calls to time."""
    images, filters = (torch.randn(each, dtype=torch.float16, device=device) for each in (images_shape, filters_shape))
    exact = in_torch(images.double(), filters.double(), stride, padding)
    error = ((conv2d(images, filters, stride, padding) - exact).norm() / exact.norm()).item()
    assert error < torch.finfo(torch.float16).eps, error
    return error, (lambda: conv2d(images, filters, stride, padding), lambda: in_torch(images, filters, stride, padding))


def main():
    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    if on_gpu:
        layers = [((128, 28, 28, 256), (256, 3, 3, 256), 1, 1), ((128, 56, 56, 256), (512, 3, 3, 256), 2, 1)]
    else:
        layers = [((2, 13, 21, 24), (40, 3, 2, 24), 2, 1)]
    for images, filters, stride, padding in layers:
        with nullcontext() if on_gpu else tw.simulate("sm_90"):
            error, rivals = check("cuda" if on_gpu else "cpu", images, filters, stride, padding)
        where = "on the GPU" if on_gpu else "in the simulator"
        print(f"{images} by {filters} with stride {stride} {where}: error {error:.1e}")
        if on_gpu:
            print_times(*rivals)


if __name__ == "__main__":
    main()
