"""Trains a Llama-shaped model from the same random weights twice, with Tilewright's attention and with the stock one.

Needs transformers. On a GPU it takes 50 steps; without one, a tiny model takes three in the simulator.
"""

import copy
from contextlib import nullcontext

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tilewright as tw
from tilewright import ops


def llama(vocabulary, heads, layers):
    sizes = {"hidden_size": 128 * heads, "intermediate_size": 352 * heads, "num_hidden_layers": layers}
    grouped = {"num_attention_heads": heads, "num_key_value_heads": max(heads // 4, 1)}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, use_cache=False, **sizes, **grouped))


def text(vocabulary, steps, batch, length):
    """Half of the tokens follow from the one before, so there is something to learn."""
    tokens, successor = torch.randint(vocabulary, (steps, batch, length)), torch.randperm(vocabulary)
    for i in range(1, length):
        tokens[..., i] = torch.where(torch.rand(steps, batch) < 0.5, successor[tokens[..., i - 1]], tokens[..., i])
    return tokens


def train(model, attention, batches):
    """The losses, and the first step's gradient for the first layer's attention."""
    model = copy.deepcopy(model).train()
    model.set_attn_implementation(attention)
    optimiser, losses, first_gradients = torch.optim.AdamW(model.parameters(), lr=3e-4), [], None
    for tokens in batches:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        optimiser.zero_grad()
        loss.backward()
        first_gradients = first_gradients or [x.grad.clone() for x in model.model.layers[0].self_attn.parameters()]
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses), first_gradients


def main():
    on_gpu = torch.cuda.is_available()
    device, vocabulary = ("cuda", 2048) if on_gpu else ("cpu", 16)
    heads, layers, steps, batch, length = (8, 4, 50, 4, 1024) if on_gpu else (2, 1, 3, 1, 64)
    torch.manual_seed(0)
    ops.register_with_transformers()
    model, batches = llama(vocabulary, heads, layers).to(device), text(vocabulary, steps, batch, length).to(device)
    with nullcontext() if on_gpu else tw.simulate("sm_90"):
        ours, gradients = train(model, "tilewright", batches)
    stock, stock_gradients = train(model, "sdpa", batches)
    print(f"{steps} steps {'on the GPU' if on_gpu else 'in the simulator'}\nstep    ours   stock")
    for step in sorted({*range(0, steps, 5), steps - 1}):
        print(f"{step + 1:4} {ours[step]:7.4f} {stock[step]:7.4f}")
    gap = (ours / stock - 1).abs().max()
    gradient_gap = max((x - y).norm() / y.norm() for x, y in zip(gradients, stock_gradients, strict=True))
    print(f"The losses differ by at most {gap:.3%}, and the first gradients by {gradient_gap:.2%}.")
    assert gap < 0.01 and gradient_gap < 0.05
    assert not on_gpu or ours[-1] < 0.9 * ours[0]


if __name__ == "__main__":
    main()
