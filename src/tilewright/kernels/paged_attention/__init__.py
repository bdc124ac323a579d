"""Attention over a paged cache, as a serving engine keeps one, and the op that fills it."""
