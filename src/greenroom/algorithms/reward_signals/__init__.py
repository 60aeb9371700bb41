"""Learned reward signals (curiosity, RND and GAIL) and auxiliary cloning, for any reinforcement learning algorithm."""
