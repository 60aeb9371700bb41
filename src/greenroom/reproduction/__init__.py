"""Reruns the experiments of the article and the paper, and compares the results with the published claims."""
