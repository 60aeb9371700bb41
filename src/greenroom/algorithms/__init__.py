"""The learning algorithms. `base.Algorithm` is their interface, and `registry` finds them by name."""
