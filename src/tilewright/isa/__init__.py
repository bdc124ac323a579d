"""One entry per instruction: its CUDA text, the targets that have it, what it touches, and its meaning."""
