"""The models with a quadratic penalty, on C = T U'.

    LSR   minimise |C|_F^2 / 2                + lam |E|_F^2 / 2
    SMR   minimise tr C'(L + 0.01 I) C / 2    + lam |E|_F^2 / 2
    CIL2  minimise |C|_F^2 / 2                + lam sum_ij w^2 (1 - exp(-E_ij^2 / 2 w^2))

`row_problem` has LSR's closed form, on which `smooth` (SMR) and `correntropy` (CIL2) build.
"""
