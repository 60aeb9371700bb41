"""ML-Agents' configuration, flags and results directory, as configuration and callbacks of the training loop."""
