"""The stages of a decoding step, but for attention. Each waits for what it reads, and signals what it has written."""

from math import inf

import tilewright as tw
from tilewright.kernels.common.types import Index
from tilewright.kernels.decoder.arguments import NO_TOKEN
from tilewright.kernels.decoder.configs import MOST_SEQUENCES, ROWS, WARPS
from tilewright.kernels.decoder.products import Product
from tilewright.kernels.decoder.progress import Count, Done, Step
from tilewright.kernels.moe.gates import GATES
from tilewright.kernels.sampling.configs import RUN
from tilewright.kernels.sampling.kernel import draw_token
from tilewright.kernels.sampling.settings import Noise
from tilewright.kernels.sampling.summaries import Summary, part_layout, summarised

_LOGITS_LAYOUT = part_layout(tw.float32, WARPS, 64)
(_LOGITS_IN_A_PART,) = _LOGITS_LAYOUT.shape


def _residual_after(step: Step, additions: Index) -> Count:
    return Done.RESIDUAL, (1 + additions) * tw.cdiv(step.shape.hidden, ROWS)


def embed(step: Step, _: Index) -> None:
    if tw.block_index() == tw.block_count() - 1:
        request, part = step.request, (MOST_SEQUENCES, 1024)
        rows = step.model.embedding[request.tokens[step.number]]
        for i in range(tw.cdiv(step.shape.hidden, part[1])):
            tw.copy(request.residual.tile(part, (0, i)), rows.tile(part, (0, i)))
        step.signal(*_residual_after(step, 0))


def project_qkv(step: Step, layer: Index) -> None:
    model, request, shape = step.model, step.request, step.shape.matrices["qkv"]
    product = Product(step, layer, request.residual, model.qkv, shape, model.attention_norm)
    product.run(_residual_after(step, 2 * layer), request.qkv, Done.QKV)


def project_out(step: Step, layer: Index) -> None:
    request, shape = step.request, step.shape.matrices["out"]
    product = Product(step, layer, request.attended, step.model.out, shape, addend=request.residual)
    product.run((Done.ATTENTION, (layer + 1) * step.batch * step.shape.key_heads), request.residual, Done.RESIDUAL)


def project_up(step: Step, layer: Index) -> None:
    model, request, shape = step.model, step.request, step.shape.matrices["up"]
    product = Product(step, layer, request.residual, model.gate_up, shape, model.mlp_norm, matrices=2)
    product.run(
        _residual_after(step, 2 * layer + 1), request.gated, Done.GATED, lambda *both: GATES["swiglu"](*both)[0]
    )


def project_down(step: Step, layer: Index) -> None:
    request, shape = step.request, step.shape.matrices["down"]
    product = Product(step, layer, request.gated, step.model.down, shape, addend=request.residual)
    product.run((Done.GATED, (layer + 1) * tw.cdiv(step.shape.inner, ROWS)), request.residual, Done.RESIDUAL)


def project_logits(step: Step, layers: Index) -> None:
    model, request, shape = step.model, step.request, (step.shape.vocabulary, step.shape.hidden)
    product = Product(step, 0, request.residual, model.head, shape, model.head_norm)
    product.run(_residual_after(step, 2 * layers), request.logits, Done.LOGITS)


def summarise_logits(step: Step, _: Index) -> None:
    request, parts = step.request, tw.cdiv(step.shape.vocabulary, _LOGITS_IN_A_PART)
    for task in range(tw.block_index(), step.batch * parts, tw.block_count()):
        place, scale = divmod(task, parts), request.settings.rule(0)[0].scale
        step.wait(Done.LOGITS, tw.cdiv(step.shape.vocabulary, ROWS))
        logits = tw.load(request.logits.tile(_LOGITS_IN_A_PART, place), like=_LOGITS_LAYOUT, fill=-inf)
        found = summarised(tw.reshape(logits, (_LOGITS_IN_A_PART // RUN, RUN)), scale)
        for tensor, numbers in zip((request.tops, request.masses), found, strict=True):
            tw.store(tensor.tile(numbers.shape, place), numbers)
        step.signal(Done.SUMMARY)


def draw(step: Step, _: Index) -> None:
    request, vocabulary = step.request, step.shape.vocabulary
    for row in range(tw.block_count() - 1 - tw.block_index(), step.batch, tw.block_count()):
        rule, noise = request.settings.rule(row)[0], Noise(request.seeds[row], request.starts[row] + step.number)
        step.wait(Done.SUMMARY, step.batch * tw.cdiv(vocabulary, _LOGITS_IN_A_PART))
        summary = Summary(request.tops[row], request.masses[row])
        token, is_sound = draw_token(request.logits[row], summary, rule, noise, step.config.draw)
        if tw.thread_index() == 0:
            request.tokens[step.number + 1, row] = token if is_sound else NO_TOKEN
        tw.sync()  # before the next row overwrites the sampler's shared memory
