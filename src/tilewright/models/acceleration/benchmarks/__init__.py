"""`accelerate` against Liger, torch.compile and the stock model. Models come from configs, with random weights."""
