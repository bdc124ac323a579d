"""What the decoding kernel is given: a model's shape and weights, and one request's buffers."""

from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.sampling.configs import RUN
from tilewright.kernels.sampling.settings import Settings

Shapes = dict[str, tuple[int, ...]]
PAGE = 128  # positions of the cache, as the prompts' ops see it. They build a kernel for each size of page
NO_TOKEN = -1  # is drawn from logits that are not numbers. The next step embeds it as zeros


class ModelShape(NamedTuple):
    hidden: int
    inner: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    eps: float

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.heads // self.key_heads

    @property
    def projected(self) -> int:
        """The length of a token's queries, keys and values together."""
        return (self.heads + 2 * self.key_heads) * self.head_size

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The rows and columns of a layer's weights. The gate's are like `up`'s."""
        attention = {"qkv": (self.projected, self.hidden), "out": (self.hidden, self.heads * self.head_size)}
        return attention | {"up": (self.inner, self.hidden), "down": (self.hidden, self.inner)}


class Linear(NamedTuple):
    """One product of every layer. With `scales`, it has four-bit weights, in the arrays of `pack_weights`."""

    weights: tw.Tensor  # [layer, row, column], or [layer, panel, chunk, word]
    bias: tw.Tensor | None = None  # [layer, row]
    scales: tw.Tensor | None = None  # [layer, group of columns, row]
    zeros: tw.Tensor | None = None  # likewise
    factors: tw.Tensor | None = None  # [layer, for the product or for unpacking, row]


class Norm(NamedTuple):
    """An RMS norm of every layer. Its weights are divided by its gain, so that float16 holds their product with x."""

    weights: tw.Tensor  # [layer, column]
    gains: tw.Tensor  # [layer]


class Model(NamedTuple):
    embedding: tw.Tensor
    attention_norm: Norm
    qkv: Linear
    qk_norms: tw.Tensor | None  # [layer, queries or keys, column]
    windows: tw.Tensor  # [layer]: how many keys a query sees, with its own
    out: Linear
    mlp_norm: Norm
    gate_up: Linear  # the gate's rows come first
    down: Linear
    head_norm: Norm
    head: Linear


class Request(NamedTuple):
    # These three have room for the most sequences, so that their alignment never calls for another kernel.
    tokens: tw.Tensor  # [step, sequence]: a step reads its own, and writes the next
    starts: tw.Tensor  # [sequence]: the position of step 0's token
    seeds: tw.Tensor  # [sequence]
    settings: Settings
    cos: tw.Tensor  # [position, head_size / 2]
    sin: tw.Tensor
    cache: tw.Tensor  # [layer, 2 * key head + (0 for keys, 1 for values), sequence, position, column]
    # Each of the others has a row for each sequence, and is what one stage leaves for the next.
    residual: tw.Tensor
    qkv: tw.Tensor
    split_outputs: tw.Tensor  # [sequence, key head, split, query head, column]
    split_weights: tw.Tensor  # the same, with one column: the log-sum-exp, to base two
    attended: tw.Tensor
    gated: tw.Tensor
    logits: tw.Tensor
    tops: tw.Tensor  # the sampler's summary of the logits
    masses: tw.Tensor


def buffer_shapes(shape: ModelShape, layers: int, batch: int, length: int, splits: int) -> tuple[Shapes, Shapes]:
    """Of a request's cache and what follows it: those in the weights' type, and those in float32."""
    of_splits, runs = (batch, shape.key_heads, splits, shape.group), (batch, tw.cdiv(shape.vocabulary, RUN))
    narrow = {
        "cache": (layers, 2 * shape.key_heads, batch, tw.cdiv(length, PAGE) * PAGE, shape.head_size),
        "residual": (batch, shape.hidden),
        "qkv": (batch, shape.projected),
        "attended": (batch, shape.heads * shape.head_size),
        "gated": (batch, shape.inner),
    }
    splits_parts = {"split_outputs": (*of_splits, shape.head_size), "split_weights": (*of_splits, 1)}
    return narrow, splits_parts | {"logits": (batch, shape.vocabulary), "tops": runs, "masses": runs}
