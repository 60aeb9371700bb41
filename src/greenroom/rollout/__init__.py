"""Collection of rollouts from environments, with episode statistics, reward shaping and self-play."""
