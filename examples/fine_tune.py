"""Fine-tunes a pretrained model on a text file, after the one line that puts Tilewright's ops in it.

Needs transformers. On a GPU:

    python examples/fine_tune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --text notes.txt --output tuned

Without `--text` it learns Python's language reference. With no GPU it runs in the simulator, where one step of that
model takes many minutes.
"""

import argparse
import time
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw
from tilewright import models


def train(model, tokens, options):
    """Each step takes windows of the text at random. The weights stay in float32, and the products are in bfloat16."""
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, fused=True)
    windows = tokens.to(model.device).unfold(0, options.length, 1)
    for step in range(1, options.steps + 1):
        start, batch = time.perf_counter(), windows[torch.randint(len(windows), (options.batch,))]
        with torch.autocast(model.device.type, torch.bfloat16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}, {time.perf_counter() - start:.3f} s")


def main(arguments=None):
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a file in UTF-8")
    parser.add_argument("--output", type=Path, help="a new or empty folder for the result")
    parser.add_argument("--steps", type=int, default=100 if on_gpu else 1)
    parser.add_argument("--batch", type=int, default=8 if on_gpu else 1)
    parser.add_argument("--length", type=int, default=1024 if on_gpu else 16, help="the tokens in each row")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--fp8", action="store_true")
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch, options.length - 1) < 1:
        parser.error("--steps and --batch are at least 1, and --length at least 2")
    if options.output and options.output.exists() and (options.output.is_file() or any(options.output.iterdir())):
        parser.error(f"{options.output} is not an empty folder")
    try:
        text = options.text.read_text("utf-8-sig") if options.text else "".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"{options.text} cannot be read as UTF-8 text: {error}")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < options.length:
        parser.error(f"the text has {len(tokens)} tokens, and --length is {options.length}")

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to("cuda" if on_gpu else "cpu")
    models.accelerate(model, fp8=options.fp8)

    torch.manual_seed(0)
    print("on the GPU" if on_gpu else "in the simulator")
    with nullcontext() if on_gpu else tw.simulate("sm_90", check=False, schedules=1, size_limit=2**30):
        train(model.train(), tokens, options)
    if options.output:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)
        print(f"{options.output} loads in stock transformers.")


if __name__ == "__main__":
    main()
