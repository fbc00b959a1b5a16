"""The nuclear norm with any other terms: NNLRS, LRRLC, GLRR, MLRR, and entrywise LRR.

    minimise |C|_* + beta penalty(C) + lam error(X - C X)

`problem` states this for T (C itself, or its left factor), `admm`, `ladmap` and `alm` iterate,
and `certificate` computes the duality gap.
"""
