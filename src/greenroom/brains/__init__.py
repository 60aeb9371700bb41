"""Brains, which choose actions without training: an exported model, a heuristic, a player or a random policy."""
