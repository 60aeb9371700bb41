"""The environment interface, the registry of environment kinds, and adapters for each kind."""
