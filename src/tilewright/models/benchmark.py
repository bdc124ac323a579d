"""A Llama-shaped model's training step on our attention: padded and packed batches against a dense one."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.skipping import Skipped
from tilewright.harness.tables import Table, error_text, ratio_text, speed_text
from tilewright.harness.timing import check_error, in_turns
from tilewright.models.acceleration.benchmarks import curves, lengths, steps
from tilewright.models.attention_backend import NAME, register_with_transformers
from tilewright.models.batches import LENGTH, ROWS, batches_of, seconds_of

Benchmark = Callable[[Any], Iterator[Table | Skipped]]

# Llama-3.2-1B's layers. Fewer of them, and a small vocabulary, give attention no smaller a share of the step.
LLAMA = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8,
    "num_hidden_layers": 4, "vocab_size": 8192,
}  # fmt: skip
_ALLOWED_ROUNDINGS = 8  # between two attentions' gradients, after all the layers


def _step(model: Any, batch: dict[str, Any]) -> Any:
    """The gradient that has come through every layer."""
    model.zero_grad()
    model(**batch, use_cache=False).loss.backward()
    return model.model.layers[0].self_attn.k_proj.weight.grad


def bench_transformers(torch: Any) -> Iterator[Table | Skipped]:
    transformers, dtype = importlib.import_module("transformers"), getattr(torch, sixteen_bit_type(torch))
    register_with_transformers()
    models, batches, errors = [], batches_of(torch, LLAMA["vocab_size"]), []
    for attention in (NAME, "sdpa"):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**LLAMA, max_position_embeddings=LENGTH, attn_implementation=attention)
        models.append(transformers.LlamaForCausalLM(config).to(device="cuda", dtype=dtype))
    for name, batch in batches.items():
        ours, stock = (_step(model, batch).double() for model in models)
        errors.append(float((ours - stock).norm() / stock.norm()))
        check_error(errors[-1], _ALLOWED_ROUNDINGS * torch.finfo(dtype).eps, f"A step that is {name}")
    turns = [partial(_step, model, batch) for batch in batches.values() for model in models]
    seconds = in_turns([partial(seconds_of, torch, turn) for turn in turns], 5)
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


def _if_installed(bench: Benchmark) -> Benchmark:
    def measured(torch: Any) -> Iterator[Table | Skipped]:
        if importlib.util.find_spec("transformers"):
            yield from bench(torch)
        else:
            yield Skipped((), "transformers", "it is not installed. Run: pip install 'transformers>=5'")

    return measured


_ALL: dict[str, Benchmark] = {
    "transformers": bench_transformers,
    "accelerate": steps.bench_llama,
    "accelerate_batches": steps.bench_batches,
    "accelerate_families": steps.bench_families,
    "accelerate_lengths": lengths.bench_lengths,
    "accelerate_loss": curves.bench_curves,
}
BENCHMARKS = {name: _if_installed(bench) for name, bench in _ALL.items()}
