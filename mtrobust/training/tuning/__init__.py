"""Choosing ρ, from training and validation data alone."""
