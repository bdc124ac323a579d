"""The pretrained GPT-2 with Tilewright's attention, beside the stock model: their logits, and the text they generate.

Needs transformers. Runs on the GPU if there is one, and otherwise in the simulator, where this is quicker:

    python examples/gpt2.py --model distilbert/distilgpt2 --tokens 4
"""

import argparse
import copy
from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw
from tilewright import ops


def in_float16(model, attention):
    model = copy.deepcopy(model).half()
    model.set_attn_implementation(attention)
    return model


@torch.no_grad()
def compare(model, prompt, count):
    """Gives the tokens that we and the stock model generate. `model` is in float32, and judges both."""
    ops.register_with_transformers()
    ours, stock = in_float16(model, "tilewright"), in_float16(model, "sdpa")
    greedy = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    with nullcontext() if prompt.is_cuda else tw.simulate("sm_90", check=False):
        tokens = ours.generate(prompt, **greedy)
        logits = ours(tokens).logits
    stock_tokens, stock_logits, exact = stock.generate(prompt, **greedy), stock(tokens).logits, model(tokens).logits
    error, stock_error = (
        (x.float().log_softmax(-1) - exact.log_softmax(-1)).abs().max() for x in (logits, stock_logits)
    )
    print(f"{'on the GPU' if prompt.is_cuda else 'in the simulator'}, against float32:")
    print(f"the largest error of a normalised logit is {error:.4f}; the stock model's is {stock_error:.4f}")
    assert error <= 2 * stock_error
    # Two float16 models may part ways where two tokens nearly tie, but only there.
    choices = exact[0, prompt.shape[1] - 1 : -1]
    assert (choices.amax(1) - choices.gather(1, tokens[0, prompt.shape[1] :, None])[:, 0]).max() <= 4 * stock_error
    return tokens[0], stock_tokens[0]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--prompt", default="The first thing to know about a GPU is")
    parser.add_argument("--tokens", type=int, default=40 if torch.cuda.is_available() else 4, help="how many to add")
    options = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids.to(device)
    ours, stock = (tokenizer.decode(tokens) for tokens in compare(model, prompt, options.tokens))
    print(f"ours:  {ours!r}\nstock: {stock!r}\nThe texts {'are the same' if ours == stock else 'part at a near tie'}.")


if __name__ == "__main__":
    main()
