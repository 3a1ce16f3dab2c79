"""Data sets, the order of their rows, and loading."""
