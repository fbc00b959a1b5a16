"""The sample of raw rows on which preprocessing steps are fitted."""

import numpy as np

from dasklrr.blocks import RowBlocks
from dasklrr.types import Array

RAW_SAMPLE_SIZE = 4096
RAW_SAMPLE_VALUES = 2**24


def sample_raw_rows(X: RowBlocks[Array], seed: int) -> Array:
    """Return a random sample of `X`. This reads every block, so a stage samples only once."""
    return X.sample(int(np.clip(RAW_SAMPLE_VALUES // X.n_columns, 200, RAW_SAMPLE_SIZE)), seed)
