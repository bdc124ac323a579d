"""Cross-entropy over a vocabulary of any width, as a torch op. Each pass reads the logits once.

On a GPU this checks and times both passes against torch; without one it checks a few rows in the simulator.
"""

import math
from contextlib import nullcontext

import torch
from timing import print_times
from torch.nn import functional

import tilewright as tw

LOWEST = torch.finfo(torch.float32).min


def fast_exp(x):
    return tw.exp2(x * math.log2(math.e), fast=True)


def load_logits(tile):
    """Rows of an odd width are not aligned: `like=tile` still has neighbouring threads read neighbouring words."""
    return tw.load(tile, like=tile, fill=-math.inf).astype(tw.float32)


@tw.kernel(warps=8, blocks_per_sm=4)
def write_losses(logits, labels, ignore_index, losses, log_sums, *, width=4096):
    rows, words = logits.shape
    for row in tw.tasks(rows):
        peak, sums = LOWEST, 0.0  # not -inf, or logits of -inf would give NaN
        for j in range(tw.cdiv(words, width)):
            x = load_logits(logits.tile(width, (row, j)))
            new_peak = x.max(initial=peak)
            peak, sums = new_peak, sums * fast_exp(peak - new_peak) + fast_exp(x - new_peak)
        log_sum, label = peak + tw.log(sums.sum()), labels[row]
        if tw.thread_index() == 0:
            chosen = logits[row, label].astype(tw.float32) if 0 <= label < words else math.nan
            losses[row], log_sums[row] = 0.0 if label == ignore_index else log_sum - chosen, log_sum


@tw.kernel(warps=8, blocks_per_sm=4)
def write_gradient(logits, labels, ignore_index, log_sums, d_losses, d_logits, *, width=4096):
    for row, j in tw.tasks(logits.grid(width), band=1):
        x, label = load_logits(logits.tile(width, (row, j))), labels[row]
        is_label = tw.indices(x)[0] == label.astype(tw.int32) - j * width
        gradient = (fast_exp(x - log_sums[row]) - is_label) * tw.where(label == ignore_index, 0.0, d_losses[row])
        tw.store(d_logits.tile(width, (row, j)), gradient.astype(d_logits.dtype))


def save(result, logits, labels, ignore_index):
    return logits, labels, ignore_index, result[1]


def backward(saved, wanted, gradient):
    d_logits = torch.empty_like(saved[0])
    write_gradient(*saved, gradient[0], d_logits)
    return {"logits": d_logits}


@tw.op(backward=backward, save=save)
def losses_and_log_sums(logits, labels, ignore_index):
    losses, log_sums = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    write_losses(logits, labels, ignore_index, losses, log_sums)
    return losses, log_sums


def cross_entropy(logits, labels, ignore_index=-100):
    """The mean over the rows that are not ignored, in float32. A label outside the vocabulary makes it NaN."""
    losses, _ = losses_and_log_sums(logits, labels, ignore_index)
    return losses.sum() / (labels != ignore_index).sum()


def both_passes(function, logits, labels):
    loss = function(logits, labels)
    return loss.detach(), *torch.autograd.grad(loss, logits)


def check(device, rows, words):
    """Gives the errors of the loss and of its gradient, and the two calls to time."""
    logits = (4 * torch.randn(rows, words, dtype=torch.bfloat16, device=device)).requires_grad_()
    labels = torch.randint(words, (rows,), device=device)
    labels[1::16] = -100
    rivals = [lambda f=f: both_passes(f, logits, labels) for f in (cross_entropy, functional.cross_entropy)]
    exact = both_passes(functional.cross_entropy, logits.double(), labels)
    errors = [((x - y).norm() / y.norm()).item() for x, y in zip(rivals[0](), exact, strict=True)]
    assert errors[0] < 1e-5, errors
    assert errors[1] < torch.finfo(torch.bfloat16).eps, errors
    return errors, rivals


def main():
    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    for rows, words in [(4096, 50257), (4096, 32000)] if on_gpu else [(3, 50257)]:
        with nullcontext() if on_gpu else tw.simulate("sm_90"):
            errors, rivals = check("cuda" if on_gpu else "cpu", rows, words)
        where = "on the GPU" if on_gpu else "in the simulator"
        print(f"{rows} rows of {words} {where}: error {errors[0]:.1e}, and {errors[1]:.1e} in the gradient")
        if on_gpu:
            print_times(*rivals)


if __name__ == "__main__":
    main()
