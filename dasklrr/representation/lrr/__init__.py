"""Solvers for low-rank representation (LRR) and its nuclear-norm variants."""
