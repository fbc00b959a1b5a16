"""Sparse coding of each row independently: the l1-graph, SPG, LNP and CASS.

    minimise |c|_1 + lam error(x - c X),  with c_i = 0 for the row itself

`codes` solves one row over a working set of atoms, `working_set` grows that set until the code is
optimal, and `solver` runs this over all rows. `trace_lasso` has CASS's penalty and row solver.
"""
