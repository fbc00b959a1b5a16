"""Solvers for the sparse-coding and ridge baselines of the LRR papers."""
