"""What makes a `tw.op` one of torch's operators. These modules import torch, so they are loaded on first need."""
