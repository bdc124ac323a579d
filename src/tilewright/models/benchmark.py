"""A Llama-shaped model's training step on our attention: padded and packed batches against a dense one."""

import importlib
import importlib.util
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.skipping import Skipped
from tilewright.harness.tables import Table, error_text, ratio_text, speed_text
from tilewright.harness.timing import check_error, in_turns
from tilewright.models.attention_backend import NAME, register_with_transformers

# Llama-3.2-1B's layers. Fewer of them, and a small vocabulary, give attention no smaller a share of the step.
LLAMA = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8,
    "num_hidden_layers": 4, "vocab_size": 8192,
}  # fmt: skip
ROWS, LENGTH = 4, 4096
_ENDS = 0, 0.06, 0.3, 0.41, 0.75, 0.78, 1  # of the documents in a packed row
_FILLED = 1, 0.9, 0.66, 0.45  # of each padded row
_ALLOWED_ROUNDINGS = 8  # between two attentions' gradients, after all the layers


def _batches(torch: Any) -> dict[str, dict[str, Any]]:
    """Each has as many tokens. Packed ones are one long row, as transformers' own collator makes them."""
    tokens = torch.randint(LLAMA["vocab_size"], (ROWS, LENGTH), device="cuda")
    positions = torch.arange(LENGTH, device="cuda")
    is_token = torch.stack([positions < round(share * LENGTH) for share in _FILLED])
    ends = sorted({round((row + end) * LENGTH) for row in range(ROWS) for end in _ENDS})
    restarting = torch.cat([positions[: stop - start] for start, stop in pairwise(ends)])[None]
    packed = {"input_ids": tokens.view(1, -1), "labels": tokens.view(1, -1), "position_ids": restarting}
    offsets = torch.tensor(ends, dtype=torch.int32, device="cuda")

    def padded(mask: Any) -> dict[str, Any]:
        predicted = mask & mask.roll(1, 1)  # a label after padding would be predicted from it
        return {"input_ids": tokens, "labels": tokens.where(predicted, -100), "attention_mask": mask.long()}

    return {
        "dense": {"input_ids": tokens, "labels": tokens},
        "padded on the right": padded(is_token),
        "padded on the left": padded(is_token.flip(1)),
        "packed, by position ids": packed,
        "packed, by `cu_seq_lens`": packed | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
    }


def _step(model: Any, batch: dict[str, Any]) -> Any:
    """The gradient that has come through every layer."""
    model.zero_grad()
    model(**batch, use_cache=False).loss.backward()
    return model.model.layers[0].self_attn.k_proj.weight.grad


def _seconds(torch: Any, step: Callable[[], object]) -> float:
    """By the host's clock, since building a mask may synchronise."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def bench_transformers(torch: Any) -> Iterator[Table | Skipped]:
    if not importlib.util.find_spec("transformers"):
        yield Skipped((), "transformers", "it is not installed. Run: pip install 'transformers>=5'")
        return
    transformers, dtype = importlib.import_module("transformers"), getattr(torch, sixteen_bit_type(torch))
    register_with_transformers()
    models, batches, errors = [], _batches(torch), []
    for attention in (NAME, "sdpa"):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**LLAMA, max_position_embeddings=LENGTH, attn_implementation=attention)
        models.append(transformers.LlamaForCausalLM(config).to(device="cuda", dtype=dtype))
    for name, batch in batches.items():
        ours, stock = (_step(model, batch).double() for model in models)
        errors.append(float((ours - stock).norm() / stock.norm()))
        check_error(errors[-1], _ALLOWED_ROUNDINGS * torch.finfo(dtype).eps, f"A step that is {name}")
    steps = [partial(_step, model, batch) for batch in batches.values() for model in models]
    seconds = in_turns([partial(_seconds, torch, step) for step in steps], 5)
    rows = [
        [
            name,
            speed_text(own * 1e3),
            ratio_text(own / seconds[0]),
            speed_text(sdpa * 1e3),
            ratio_text(sdpa / own),
            error_text(error),
        ]
        for name, own, sdpa, error in zip(batches, seconds[::2], seconds[1::2], errors, strict=True)
    ]
    title = f"A training step of {LLAMA['num_hidden_layers']} layers of Llama-3.2-1B, on {ROWS} x {LENGTH} tokens"
    yield Table(title, ("Batch", "ms", "Over the dense step's", "sdpa's ms", "Ratio", "Difference from sdpa"), rows)


BENCHMARKS = {"transformers": bench_transformers}
