"""Environments made of pure JAX functions, whose rollouts compile into one call."""
