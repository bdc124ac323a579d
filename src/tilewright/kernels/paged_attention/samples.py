"""Random serving steps in torch, and the float64 formula, for the report and the benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

LATENT, ROTARY = 512, 64  # the sizes of the parts of an MLA key


class Step(NamedTuple):
    lengths: Sequence[int]
    queries: Sequence[int] | None = None  # with none, one each
    heads: int = 32
    key_heads: int = 8
    size: int = 128
    page_size: int = 16
    is_fp8: bool = False

    @property
    def is_latent(self) -> bool:
        return self.size == LATENT + ROTARY

    @property
    def counts(self) -> Sequence[int]:
        return self.queries or [1] * len(self.lengths)

    @property
    def pages(self) -> list[int]:
        return [-(-length // self.page_size) for length in self.lengths]


def integers(torch: Any, values: Sequence[int], device: Any) -> Any:
    return torch.tensor(values, dtype=torch.int32, device=device)


def offsets_of(torch: Any, counts: Sequence[int], device: Any) -> Any:
    return integers(torch, [0, *accumulate(counts)], device)


@dataclass(frozen=True)
class Sample:
    """Pages are shuffled, and have their heads first, which suits FlashInfer best."""

    step: Step
    q: Any
    k_cache: Any
    v_cache: Any
    table: Any
    lengths: Any
    offsets: Any

    @classmethod
    def of(cls, torch: Any, step: Step, dtype: Any, device: str) -> "Sample":
        def cache() -> Any:
            values = torch.randn(sum(step.pages), step.key_heads, step.page_size, step.size, dtype=dtype, device=device)
            return values.to(torch.float8_e4m3fn if step.is_fp8 else dtype).transpose(1, 2)

        k, order = cache(), torch.randperm(sum(step.pages), dtype=torch.int32, device=device)
        table = torch.nn.utils.rnn.pad_sequence(order.split(step.pages), batch_first=True).contiguous()
        q = torch.randn(sum(step.counts), step.heads, step.size, dtype=dtype, device=device)
        offsets = offsets_of(torch, step.queries, device) if step.queries else None
        v = k[..., :LATENT] if step.is_latent else cache()
        return cls(step, q, k, v, table, integers(torch, step.lengths, device), offsets)

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.q, self.k_cache, self.v_cache, self.table, self.lengths

    def rows_of(self, sequence: int) -> slice:
        start = sum(self.step.counts[:sequence])
        return slice(start, start + self.step.counts[sequence])

    def exact(self, torch: Any, sequence: int) -> Any:
        step, length, q = self.step, self.step.lengths[sequence], self.q[self.rows_of(sequence)].double()
        pages = self.table[sequence, : step.pages[sequence]].long()
        k, v = (x.view(torch.uint8)[pages].view(x.dtype).flatten(0, 1)[:length].double() for x in self.arrays[1:3])
        scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (step.key_heads, -1)), k) * step.size**-0.5
        scores += torch.full_like(scores[0, 0], -torch.inf).triu(length - len(q) + 1)
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1, 2)
