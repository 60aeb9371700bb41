"""The adapter for PettingZoo parallel environments."""
