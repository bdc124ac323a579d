"""Small models for `Decoder`, and its comparison with transformers."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
import transformers
from machines import Machine

import tilewright as tw
from tilewright import models
from tilewright.cuda import driver
from tilewright.targets import Feature, as_target, nearest_target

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
    if not machine.is_gpu:
        with tw.simulate(machine.target, **{"schedules": 1} | simulation):
            yield "cpu"
        return
    if not nearest_target(driver.device(0).capability).has(as_target(machine.target).features & ~Feature.MMA_F8F6F4):
        pytest.skip(f"This GPU lacks instructions of {machine.target}")
    with tw.target(machine.target), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).* spills ")  # test_decoder_builds.py judges that
        yield "cuda"


def on_targets(*by_default, others=(), gpu=("sm_90",)):
    """As `machines.on`. A kernel of this size takes seconds to trace, so the `others` wait for --everything."""
    marks = dict.fromkeys(by_default, ()) | dict.fromkeys(others, pytest.mark.exhaustive)
    machines = [pytest.param(Machine(name, False), id=f"simulated-{name}", marks=mark) for name, mark in marks.items()]
    machines += [pytest.param(Machine(name, True), id=f"gpu-{name}", marks=pytest.mark.gpu) for name in gpu]
    return pytest.mark.parametrize("machine", machines)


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
