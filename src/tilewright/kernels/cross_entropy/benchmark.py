"""The loss and both its gradients, against torch.compile on whole logits, and against Liger where it is installed."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.skipping import or_skipped
from tilewright.harness.tables import Table
from tilewright.harness.training import CHECKED_ROWS, Function, Race, gradient_of_first, installed, race, table_of_races
from tilewright.kernels.cross_entropy.op import linear_cross_entropy
from tilewright.kernels.cross_entropy.reference import exact_loss

CASES = {  # tokens, hidden and vocabulary; and the cap
    "Llama-3.2-1B": ((16384, 2048, 128256), None),
    "Qwen2.5-7B": ((8192, 3584, 152064), None),
    "Gemma-2-2B, capped": ((6000, 2304, 256000), 30.0),
    "GPT-2": ((12288, 768, 50257), None),
}
_LIGER = "liger_kernel.transformers.functional"
_LONG_CHUNKS = 16  # Liger's `chunk_mem_const`: 4,096 tokens at Llama's shape


def _losses(torch: Any, softcap: float | None) -> dict[str, Function]:
    def whole(x: Any, weight: Any, labels: Any) -> Any:
        logits = (x @ weight.T).float()
        return torch.nn.functional.cross_entropy(softcap * (logits / softcap).tanh() if softcap else logits, labels)

    torch.compiler.reset()
    losses = {
        "ours": partial(linear_cross_entropy, softcap=softcap),
        "torch.compile": torch.compile(whole, dynamic=False),
    }
    if liger := installed(_LIGER):
        loss = partial(liger.liger_fused_linear_cross_entropy, softcap=softcap)
        losses |= {"Liger": loss, "Liger, long chunks": partial(loss, chunk_mem_const=_LONG_CHUNKS)}
    return losses


def _measure(torch: Any, case: str) -> Race:
    (tokens, hidden, vocabulary), softcap = CASES[case]
    random = partial(torch.randn, dtype=getattr(torch, sixteen_bit_type(torch)), device="cuda")
    x, weight = random(tokens, hidden), random(vocabulary, hidden) * 0.05
    labels = torch.randint(vocabulary, (tokens,), device="cuda")
    scale = torch.full((), 1.0 if x.dtype is torch.bfloat16 else 2.0**14, device="cuda")  # a loss scale, for float16

    def of_first_rows(rows: Any) -> Any:
        return exact_loss(rows, weight, labels[:CHECKED_ROWS], softcap=softcap, num_items_in_batch=tokens)

    exact = gradient_of_first(torch, of_first_rows, [x[:CHECKED_ROWS].double()], scale.double())
    steps = {
        name: partial(gradient_of_first, torch, loss, (x, weight, labels), scale)
        for name, loss in _losses(torch, softcap).items()
    }
    return race(torch, CASES[case][0], case, steps, exact, torch.finfo(x.dtype).eps)


def bench_loss(torch: Any) -> Iterator[Table]:
    races = [or_skipped(torch, shape, case, partial(_measure, torch, case)) for case, (shape, _) in CASES.items()]
    notes = [] if installed(_LIGER) else ["For Liger's figures, run: pip install liger-kernel"]
    title = "The loss and both gradients, as tokens x hidden x vocabulary"
    yield table_of_races(title, "`linear_cross_entropy`, both passes", races, notes)


BENCHMARKS = {"linear_cross_entropy": bench_loss}
