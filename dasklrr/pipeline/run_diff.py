"""The differences between a labelling and the store's last finished one."""

import numpy as np

from dasklrr.blocks import RowBlocks
from dasklrr.errors import StorageUnreachableError, StoreError
from dasklrr.io.annotations import Annotations
from dasklrr.pipeline.stored_run import StoredRun
from dasklrr.semi_supervised.scores import predict_class_indices
from dasklrr.store.dataset import StoredDataset
from dasklrr.store.job_state import JobState
from dasklrr.types import Array, Json
from dasklrr.workflow.propagation import LabellingResult


def compare_runs(
    state: JobState, data: StoredDataset, annotations: Annotations, labelling: LabellingResult
) -> Json | None:
    """Compare with the previous model in `state`; None if it is of other data or is unreadable."""
    if not state.model or "propagate" not in state.model["stages"]:
        return None
    try:
        previous = StoredRun(state.store, state.model)
        if previous.data.digest == data.digest and (old := previous.labels):
            old_scores = previous.load_stage("propagate", LabellingResult).probabilities
            n_changed = _count_changed_rows(old_scores, old, labelling.probabilities, annotations)
            return _compare_annotations(old, annotations) | {"n_changed_rows": n_changed}
    except StorageUnreachableError:
        raise
    except StoreError:
        pass  # a corrupt model is about to be replaced anyway
    return None


def _compare_annotations(old: Annotations, new: Annotations) -> Json:
    old_indices, new_indices = old.annotated_indices, new.annotated_indices
    common, in_old, in_new = np.intersect1d(old_indices, new_indices, return_indices=True)
    is_corrected = old.get_label_texts()[in_old] != new.get_label_texts()[in_new]
    return {
        "n_new_labels": len(new_indices) - len(common),
        "n_corrected_labels": int(np.count_nonzero(is_corrected)),
        "n_removed_labels": len(old_indices) - len(common),
        "new_classes": sorted(set(new.classes) - set(old.classes), key=new.classes.index),
        "removed_classes": sorted(set(old.classes) - set(new.classes), key=old.classes.index),
    }


def _count_changed_rows(
    old_scores: RowBlocks[Array], old: Annotations, new_scores: RowBlocks[Array], new: Annotations
) -> int:
    """Count the rows, annotated in neither `old` nor `new`, whose predicted class differs."""
    new_codes = {name: code for code, name in enumerate(new.classes)}
    old_to_new = np.array([*(new_codes.get(name, len(new_codes)) for name in old.classes), -1])
    old_codes = old_scores.map(predict_class_indices).rechunk(new_scores.bounds)
    annotated_indices = np.union1d(old.annotated_indices, new.annotated_indices)
    excluded = new_scores.partition_indices(annotated_indices)
    return new_scores.reduce(_count_block_changes, old_codes, old_to_new, excluded)


def _count_block_changes(
    scores: Array, old_codes: Array, old_to_new: Array, excluded: tuple[Array]
) -> int:
    is_changed = predict_class_indices(scores) != old_to_new[old_codes]
    return int(np.delete(is_changed, excluded[0]).sum())
