"""Infrastructure with no RL logic: XLA tuning, devices, threads, seeding, signals, files and YAML."""
