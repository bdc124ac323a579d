"""A whole decoding step of a Llama-like model as one kernel: a megakernel."""
