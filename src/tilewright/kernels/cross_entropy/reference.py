"""The loss from whole logits in float64, to hold the kernels against."""

from typing import Any

from tilewright.harness.subjects import import_torch


def exact_loss(
    x: Any, weight: Any, labels: Any, *, ignore_index: int = -100, reduction: str = "mean",
    label_smoothing: float = 0.0, softcap: float | None = None, z_loss: float = 0.0, num_items_in_batch: Any = None,
) -> Any:  # fmt: skip
    logits, is_counted = x.double() @ weight.double().T, labels != ignore_index
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    settings = {"ignore_index": ignore_index, "reduction": "none", "label_smoothing": label_smoothing}
    rows = logits.reshape(-1, len(weight))
    losses = import_torch().nn.functional.cross_entropy(rows, labels.flatten().long(), **settings).view(labels.shape)
    losses = losses + (z_loss * logits.logsumexp(-1).square()).masked_fill(~is_counted, 0)
    if reduction == "none":
        return losses
    if num_items_in_batch is None:
        num_items_in_batch = is_counted.sum() if reduction == "mean" else 1
    return losses.sum() / num_items_in_batch
