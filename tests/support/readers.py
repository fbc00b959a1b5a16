"""Reading a features file as the workers of a job do."""

import pickle

import numpy as np

from dasklrr.io.readers import ReadOptions, open_features


def read_by_ranges(path, **options):
    """Return the matrix, ids, labels and feature names, read range by range from a pickled copy."""
    source = pickle.loads(pickle.dumps(open_features(path, ReadOptions(**options))))
    batches = [
        batch
        for row_range in source.plan_read_ranges(7)
        for batch in source.iter_batches(7, *row_range)
    ]
    ids = [value for batch in batches for value in batch.ids.to_pylist()]
    labels = source.has_labels and [v for batch in batches for v in batch.labels.to_pylist()]
    return np.concatenate([b.X for b in batches]), ids, labels, list(source.feature_names or ())
