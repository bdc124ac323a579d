"""Runs a program in NumPy, lane by lane, and checks it."""
