"""Specs, transitions, spaces and setting types that every other package builds on. Imports no JAX."""
