"""Adapters for Gymnasium environments and vector environments."""
