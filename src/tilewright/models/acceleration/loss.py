"""A language model's head and its loss, as `linear_cross_entropy`. The model's own forward pass runs around them."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.kernels.cross_entropy.op import linear_cross_entropy
from tilewright.models.acceleration.first_step import start_builds
from tilewright.models.acceleration.linears import has_plain_weight, is_plain
from tilewright.models.acceleration.logits import unbuilt_logits
from tilewright.models.acceleration.precision import product_type, wants_tf32
from tilewright.models.acceleration.replacing import Overlay, Replacement, hooks_of
from tilewright.models.acceleration.stock import is_from_fsdp
from tilewright.models.acceleration.traced_logits import CAN_BE_TRACED, traced_logits

STOCK_LOSS = importlib.import_module("transformers.loss.loss_utils").ForCausalLMLoss
_can_return_tuple = importlib.import_module("transformers.utils").can_return_tuple


class Head(Replacement):
    """FSDP and `device_map` bring its weight only while it is called, so the loss can be had from within a call."""

    weight: Tensor

    def forward(self, input: Tensor, instead: Any = None) -> Any:
        return super().forward(input) if instead is None else instead(input, self.weight)


def can_be_fused(head: Any) -> bool:
    if not isinstance(head, Head):
        return is_plain(head) and head.bias is None
    if "forward" in head.__dict__ and "_old_forward" not in head.__dict__:
        return False
    hooks = hooks_of(head)
    if not all(is_from_fsdp(hook) for hook in hooks):
        return False
    return head.bias is None and (bool(hooks) or has_plain_weight(head))


class _WithoutLogits(Overlay):
    """Its head gives logits of no width, and keeps its input for the loss."""

    def __init__(self, model: Any, softcap: float | None) -> None:
        super().__init__(model)
        self.softcap = softcap

    def lm_head(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return hidden.new_empty((*hidden.shape[:-1], 0))

    def loss_function(
        self, logits: Tensor, labels: Tensor, vocab_size: int, num_items_in_batch: Any = None,
        ignore_index: int = -100, shift_labels: Tensor | None = None, **_: Any,
    ) -> Any:  # fmt: skip
        targets = shift_labels
        if targets is None:
            targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)

        def loss_of(hidden: Tensor, weight: Tensor) -> Any:
            self.hidden, self.weight = hidden, weight
            items = num_items_in_batch
            items = items.to(hidden.device) if isinstance(items, Tensor) else items
            return linear_cross_entropy(
                hidden.flatten(0, -2), weight, targets.flatten().to(hidden.device),
                ignore_index=ignore_index, softcap=self.softcap, num_items_in_batch=items,
            )  # fmt: skip

        head: Any = self.overlaid.lm_head
        return head(self.hidden, instead=loss_of) if isinstance(head, Head) else loss_of(self.hidden, head.weight)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Asked from traced code, torch 2.11 says yes under torch.compile too."""
    return torch.compiler.is_exporting()


class LanguageModel(Replacement):
    config: Any
    lm_head: Any
    loss_function: Any

    @classmethod
    def members_for(cls, stock: Any) -> dict[str, Any]:
        @_can_return_tuple  # type: ignore[untyped-decorator]
        def with_our_loss(model: Any, *arguments: Any, **keywords: Any) -> Any:
            if not torch.compiler.is_compiling():
                start_builds(model, keywords)
            overlay = _WithoutLogits(model, model.softcap())
            output = stock.forward(overlay, *arguments, **keywords, return_dict=True)
            # FSDP's hooks may have freed the weight, which a graph cannot tell. They have ended the graph anyway.
            is_traced = torch.compiler.is_dynamo_compiling() and not hooks_of(model.lm_head)
            lazily = traced_logits if is_traced else unbuilt_logits
            logits = lazily(overlay.hidden, overlay.weight, product_type(overlay.hidden), overlay.softcap)
            return type(output)(**{**output, "logits": logits})

        @functools.wraps(stock.forward)  # the Trainer and `generate` go by the signature
        def forward(model: Any, *arguments: Any, output_logits: bool = False, **keywords: Any) -> Any:
            is_fused = not output_logits and keywords.get("labels") is not None and model.can_do_without_logits()
            return (with_our_loss if is_fused else stock.forward)(model, *arguments, **keywords)

        return {"forward": forward}

    def softcap(self) -> float | None:
        return None

    def can_do_without_logits(self) -> bool:
        """Evaluation mostly wants them, and an exported program cannot leave them to be built later."""
        if not torch.is_grad_enabled() or _is_exporting() or (torch.compiler.is_compiling() and not CAN_BE_TRACED):
            return False
        return self.loss_function is STOCK_LOSS and can_be_fused(self.lm_head) and not wants_tf32(self.lm_head.weight)


class SoftCappedLanguageModel(LanguageModel):
    def softcap(self) -> float | None:
        cap = self.config.final_logit_softcapping
        return None if cap is None else float(cap)
