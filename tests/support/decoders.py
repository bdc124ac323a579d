"""Small models for `Decoder`, and its comparison with transformers."""

import copy
from contextlib import contextmanager

import torch
import transformers

from tilewright import models

TINY = {
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 150,
    "eos_token_id": None,
    "bos_token_id": None,
}


def random_model(family="llama", dtype=torch.float16, device="cpu", **settings):
    """Its norms and biases vary, and its scores are large enough for a wrong position or mask to show."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | settings)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 2)
            else:
                weight.normal_(0, 0.3 if weight.ndim == 1 else weight.shape[1] ** -0.5)
    return model


def left_padded(*lengths, vocabulary=TINY["vocab_size"]):
    tokens = torch.randint(vocabulary, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    return tokens, (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()


@torch.no_grad()
def exact_logits(model, tokens, mask):
    """Of transformers in float32, for the tokens that come after the prompts."""
    wide, new = copy.deepcopy(model).float(), tokens.shape[1] - mask.shape[1]
    rows = (
        torch.cat([row[: len(shown)][shown.bool()], row[len(shown) : -1]])
        for row, shown in zip(tokens, mask, strict=True)
    )
    return torch.cat([wide(row[None].to(wide.device), logits_to_keep=new).logits for row in rows])


def worst_error(logits, exact):
    """Of any one token's logits."""
    return float(((logits - exact.to(logits.device)).norm(dim=-1).cpu() / exact.norm(dim=-1).cpu()).max())


@contextmanager
def running_on(machine, **simulation):
    """Gives the device for torch."""
    with machine.chosen(**{"schedules": 1} | simulation):
        yield "cuda" if machine.is_gpu else "cpu"


def generated(machine, model, lengths, new=2, simulation=(), decoder=(), **settings):
    """The tokens, the logits, and the mask of the prompts."""
    tokens, mask = left_padded(*lengths, vocabulary=model.vocab_size)
    with running_on(machine, **dict(simulation)) as device:
        ready = models.Decoder(model.to(device), **dict(decoder))
        out = ready.generate(tokens, attention_mask=mask, max_new_tokens=new, return_logits=True, **settings)
    assert torch.equal(out[0][:, : tokens.shape[1]], tokens)
    return *out, mask


def check_logits(machine, model, lengths, new=2, **how):
    tokens, logits, mask = generated(machine, model, lengths, new, **how)
    assert torch.equal(tokens[:, mask.shape[1] :], logits.argmax(-1).cpu())
    assert worst_error(logits, exact_logits(model, tokens, mask)) < 5 * torch.finfo(model.dtype).eps
