"""Data sets and streams, their mixture, the order of their rows, and loading."""
