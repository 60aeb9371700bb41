"""Hyperparameter search (`greenroom auto`): trains runs until a policy is shown to meet a goal."""
