"""The per-thread program, and the three steps that finish it."""
