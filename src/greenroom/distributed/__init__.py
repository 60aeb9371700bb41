"""Workers that run method calls in subprocesses or on a Ray cluster."""
