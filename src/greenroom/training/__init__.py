"""The training loop, and everything that it saves, evaluates and logs."""
