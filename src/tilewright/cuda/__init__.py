"""Runs a program on the GPU: prints CUDA C++, compiles it with NVRTC, caches it and launches it."""
