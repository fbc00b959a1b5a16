"""LRR and SSLRR by Douglas-Rachford splitting, in time and memory linear in the rows.

    minimise |C|_* + lam sum_i |x_i - (C X)_i|
    affine:  each row of C sums to 1
    labels:  C_ij = 0 where i and j carry different labels

`reduction` reduces C to an n x R matrix T, `row_step` is the proximal step of all terms but the
nuclear norm, `sweeps` and `certificate` are the two passes over the rows, and `solver` iterates.
`filtered` returns the starting point, from `initialization`, if that meets the tolerance.
"""
