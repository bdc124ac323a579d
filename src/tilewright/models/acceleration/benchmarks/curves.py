"""Loss curves on real text, from the same weights and batches: is ours as near stock's as stock is to itself?"""

import importlib
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from tilewright import models
from tilewright.harness.gpu import native_target
from tilewright.harness.skipping import Skipped
from tilewright.harness.tables import Table
from tilewright.harness.timing import check_error
from tilewright.models.acceleration.benchmarks import contenders
from tilewright.models.acceleration.benchmarks.contenders import IN_FP8, OURS
from tilewright.targets import Feature

SMALL_LLAMA = {
    "model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16,
    "num_key_value_heads": 4, "num_hidden_layers": 2, "vocab_size": 256,
}  # fmt: skip
STEPS, ROWS, LENGTH = 200, 8, 512
_RATE, _LAST = 3e-4, 20
_ALLOWED = 0.05  # of the last losses: past that, it does not train alike at all
_SDPA, _EAGER = "stock, sdpa", "stock, eager attention"
_HEADINGS = "With", "First loss", f"Mean of the last {_LAST}", "Mean difference from sdpa's", "Largest"


def _text(torch: Any) -> Any:
    """Python's language reference, byte by byte. It comes with the interpreter, so this needs no network."""
    text = "".join(importlib.import_module("pydoc_data.topics").topics.values()).encode()
    torch.manual_seed(0)
    starts = torch.randint(len(text) - LENGTH, (STEPS, ROWS, 1))
    return torch.tensor(list(text))[starts + torch.arange(LENGTH)].to(device="cuda")


def losses_of(torch: Any, name: str) -> list[float]:
    """With float32 weights under autocast, and AdamW."""
    text, losses = _text(torch), []
    model = contenders.stock_model(torch, SMALL_LLAMA, torch.float32, "eager" if name == _EAGER else "sdpa")
    if name in (OURS, IN_FP8):
        models.accelerate(model, fp8=name == IN_FP8, verbose=False)
        with torch.autocast(text.device.type, torch.bfloat16):
            contenders.build_kernels(torch, [model], [{"labels": text[0]}])
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, betas=(0.9, 0.95), fused=True)
    schedule = importlib.import_module("transformers").get_cosine_schedule_with_warmup(optimizer, STEPS // 10, STEPS)
    for tokens in text:
        with torch.autocast(text.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    return list(torch.stack(losses).tolist())


def bench_curves(torch: Any) -> Iterator[Table | Skipped]:
    if not native_target(torch).has(Feature.BF16):
        yield Skipped((), "the loss curves", "they are in bfloat16, which needs sm_80.")
        return
    curves, rows = {name: losses_of(torch, name) for name in (_SDPA, _EAGER, OURS, IN_FP8)}, []
    for name, losses in curves.items():
        last, gaps = fmean(losses[-_LAST:]), [abs(x / y - 1) for x, y in zip(losses, curves[_SDPA], strict=True)]
        check_error(abs(last / fmean(curves[_SDPA][-_LAST:]) - 1), _ALLOWED, f"The last loss with {name}")
        rows.append([name, f"{losses[0]:.4f}", f"{last:.4f}", f"{fmean(gaps):.3%}", f"{max(gaps):.3%}"])
    title = f"{STEPS} steps of a small Llama on Python's language reference, {ROWS} x {LENGTH} bytes a step"
    yield Table(title, _HEADINGS, rows)
