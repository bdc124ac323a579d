"""A decoding step against a copy's rate, against the same stages as separate launches, and against transformers."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from tilewright.errors import CudaError
from tilewright.harness.gpu import sixteen_bit_type
from tilewright.harness.skipping import Skipped, or_skipped, skips_in, trying_rival
from tilewright.harness.tables import Ratios, Table, error_text, ratio_text, speed_text
from tilewright.harness.timing import check_error, in_turns
from tilewright.kernels.decoder.arguments import ModelShape
from tilewright.kernels.decoder.builds import LLAMA_1B, LLAMA_8B

DEVICE = "cuda"
STEPS, _CHECKED_STEPS, _ROUNDS = 32, 4, 5
_ALLOWED_TIMES_STOCKS_ERROR = 2
_COPIED_BYTES = 2**30


class Case(NamedTuple):
    batch: int = 1
    context: int = 128
    weights: Any = None


class Row(NamedTuple):
    cells: list[str]
    ratio: float
    copy_rate: float  # bytes read and written in a second


# Each model's cases. Rounding to int4 changes the model, so it comes last.
MODELS = {
    "Llama-3.2-1B": (LLAMA_1B, 16, (Case(), Case(context=1024), Case(context=8192), Case(8), Case(weights="int4"))),
    "Llama-3.1-8B": (LLAMA_8B, 32, (Case(), Case(context=8192), Case(8), Case(weights="int4"))),
}


def random_llama(torch: Any, shape: ModelShape, layers: int, dtype: Any, device: str) -> Any:
    transformers = importlib.import_module("transformers")
    sizes = {"hidden_size": shape.hidden, "intermediate_size": shape.inner, "vocab_size": shape.vocabulary}
    heads = {"num_attention_heads": shape.heads, "num_key_value_heads": shape.key_heads, "head_dim": shape.head_size}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=layers, max_position_embeddings=2**17)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)


def take_rounded_weights(model: Any, decoder: Any) -> None:
    """Gives the model just the weights that an int4 decoder has."""
    from tilewright.models.decoder.weights import LINEARS, matrix_of

    for name, paths in LINEARS.items():
        for number, layer in enumerate(model.model.layers):
            own = [layer.get_submodule(path).weight.data for path in paths]
            rounded = matrix_of(getattr(decoder._model, name), number, own[0].shape[1])
            for weight, rows in zip(own, rounded.split(list(map(len, own))), strict=True):
                weight.copy_(rows)


def float32_logits(torch: Any, model: Any, tokens: Any) -> Any:
    """Each weight is widened only while it is used, so the model need not fit twice."""

    class Widening(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is torch.nn.functional.linear:
                args = [each if each is None else each.float() for each in args]
            return function(*args, **kwargs or {})

    with Widening():
        embedded = model.model.embed_tokens(tokens).float()
        return model(inputs_embeds=embedded, logits_to_keep=_CHECKED_STEPS, use_cache=False).logits


def first_steps(decoder: Any, prompts: Any) -> tuple[Any, list[Any]]:
    """A generation that has taken in the prompts, and the logits of its first steps."""
    from tilewright.models.decoder.requests import sampling_settings

    generation, logits = decoder._start(list(prompts.cpu()), STEPS, sampling_settings(0.0), 0), []
    for number in range(_CHECKED_STEPS):
        generation.run(number)
        logits.append(generation.request.logits.clone())
    return generation, logits


def errors_of(torch: Any, model: Any, prompts: Any, generation: Any, logits: list[Any]) -> tuple[float, float]:
    """Ours and that of transformers in the same type, against float32."""
    tokens = torch.cat([prompts, generation.request.tokens[1:_CHECKED_STEPS, : len(prompts)].T], 1)
    exact = float32_logits(torch, model, tokens)
    stock = model(tokens, logits_to_keep=_CHECKED_STEPS, use_cache=False).logits
    own, other = (float((each - exact).norm() / exact.norm()) for each in (torch.stack(logits, 1), stock))
    check_error(own, _ALLOWED_TIMES_STOCKS_ERROR * other, "A decoding step")
    return own, other


def step_seconds(torch: Any, steps: Sequence[Callable[[int], object]]) -> list[float]:
    """Each is launched by the host token by token, as it is when it generates. The first launch is not timed."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def turn(step: Callable[[int], object]) -> float:
        for number in range(STEPS):
            step(number)
            if not number:
                start.record()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / (STEPS - 1)

    return in_turns([partial(turn, step) for step in steps], _ROUNDS)


def static_cache_step(torch: Any, model: Any, prompts: Any, compiled: Callable[[Any], Any]) -> Callable[[int], None]:
    """A greedy step of transformers, with no host in its loop. Step 0 goes back to the prompts' end."""
    length = prompts.shape[1] - 1
    cache = importlib.import_module("transformers").StaticCache(model.config, max_cache_len=length + STEPS)
    model(prompts[:, :length], past_key_values=cache, logits_to_keep=1)
    tokens = prompts[:, length:].clone()
    forward = compiled(lambda tokens: model(tokens, past_key_values=cache).logits.argmax(-1))

    def step(number: int) -> Any:
        nonlocal tokens
        if not number:
            tokens = prompts[:, length:].clone()
            for layer in cache.layers:
                layer.cumulative_length.fill_(length)
        tokens = forward(tokens).clone()
        return tokens

    return step


def copying(torch: Any) -> Callable[[int], object]:
    """It is launched eagerly: in a graph a copy is a fifth slower, which would flatter us."""
    source, destination = torch.randint(256, (2, _COPIED_BYTES), dtype=torch.uint8, device=DEVICE)
    return lambda _: destination.copy_(source)


def weight_bytes(weights: Any) -> int:
    linears = weights.qkv, weights.out, weights.gate_up, weights.down, weights.head
    return sum(each.nbytes for linear in linears for each in linear if each is not None)


def _separately(torch: Any, _: Any, decoder: Any, prompts: Any, fused_logits: list[Any]) -> Callable[[int], object]:
    decoder._fused = False
    generation, logits = first_steps(decoder, prompts)
    if not all(map(torch.equal, logits, fused_logits)):
        raise CudaError("A decoding step gives other logits as separate launches than as one.")
    return generation.run  # type: ignore[no-any-return]


def _by_transformers(torch: Any, model: Any, _: Any, prompts: Any, __: list[Any]) -> Callable[[int], object]:
    with trying_rival(torch):
        step = static_cache_step(torch, model, prompts, partial(torch.compile, mode="reduce-overhead", dynamic=False))
        for number in range(3):  # it compiles, warms up and records its graph
            step(number)
    return step


def _row(torch: Any, model: Any, case: Case, rival: Callable[..., Any]) -> Row:
    from tilewright.models.decoder.decoder import Decoder

    decoder, prompts = Decoder(model, weights=case.weights), torch.randint(model.vocab_size, case[:2], device=DEVICE)
    if case.weights:
        take_rounded_weights(model, decoder)
    generation, logits = first_steps(decoder, prompts)
    errors = errors_of(torch, model, prompts, generation, logits)
    steps = generation.run, rival(torch, model, decoder, prompts, logits), copying(torch)
    own, other, copy = step_seconds(torch, steps)
    rate = 2 * _COPIED_BYTES / copy
    weights, cache = weight_bytes(decoder._model), generation.request.cache[..., : case.context + STEPS // 2, :].nbytes
    shares = [ratio_text(count / own / rate) for count in (weights, weights + cache)]
    given = [str(case.batch), f"{case.context:,}", case.weights or str(model.dtype).removeprefix("torch.")]
    speeds = [speed_text(own * 1e6), speed_text(case.batch / own), *shares, *map(error_text, errors)]
    return Row([*given, *speeds, speed_text(other * 1e6), ratio_text(other / own)], other / own, rate)


def _bench(rival_name: str, rival: Callable[..., Any], most_cases: int | None, torch: Any) -> Iterator[Table | Skipped]:
    if not importlib.util.find_spec("transformers"):
        yield Skipped((), "Decoder", "transformers is not installed. Run: pip install 'transformers>=5'")
        return
    dtype = getattr(torch, sixteen_bit_type(torch))
    headings = "Batch", "Context", "Weights", "µs a step", "Tokens a second", "Weights, of a copy", "With the cache"
    for name, (shape, layers, cases) in MODELS.items():
        model = or_skipped(torch, (), name, partial(random_llama, torch, shape, layers, dtype, DEVICE))
        if isinstance(model, Skipped):
            yield model
            continue
        with torch.no_grad():
            measures = (partial(_row, torch, model, case, rival) for case in cases[:most_cases])
            lines = [or_skipped(torch, case[:2], name, each) for case, each in zip(cases, measures, strict=False)]
        measured = [line for line in lines if not isinstance(line, Skipped)]
        copies = [f"A copy moves {median(row.copy_rate for row in measured) / 1e12:.2f} TB/s."] if measured else []
        yield Table(
            f"A decoding step of {name}'s shape",
            (*headings, "Error", "Error of transformers", f"µs with {rival_name}", "Ratio"),
            [row.cells for row in measured],
            [*copies, *skips_in(lines)],
            [Ratios(f"`Decoder`, {name}", rival_name, [row.ratio for row in measured])] if measured else [],
        )


# torch takes minutes to compile a model for each case, so that comparison is apart, and has each model's first case.
BENCHMARKS = {
    "decoder": partial(_bench, "a launch for each stage", _separately, None),
    "decoder_transformers": partial(_bench, "transformers, compiled", _by_transformers, 1),
}
