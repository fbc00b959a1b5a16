"""The sections on the predictions and labels. Each yields nothing if it does not apply."""

import numpy as np

from dasklrr.diagnostics.novelty import FALSE_POSITIVE_RATE
from dasklrr.io.classes import NONE_OF_THESE
from dasklrr.pipeline.stored_run import StoredRun
from dasklrr.report import charts
from dasklrr.report.formatting import make_class_cell, make_row_cells, make_tooltips
from dasklrr.report.markup import (
    Elements,
    format_number,
    format_percent,
    make_bar,
    make_note,
    make_table,
    make_tag,
)
from dasklrr.report.report_data import ReportData
from dasklrr.report.scatter import Caption, plot_scatter
from dasklrr.report.totals import MAX_LISTED, THRESHOLDS
from dasklrr.workflow.labelling import LabellingJob

MAX_CLASSES = 100
MAX_LEGEND_ENTRIES = 24
LISTED_THRESHOLDS = (0.99, 0.95, 0.9, 0.8, 0.5, 0)
N_HISTOGRAM_BINS = 20
MIN_ERROR_PROBABILITY = 0.2


def render_headline(run: StoredRun, data: ReportData) -> Elements:
    """Yield the counts, accuracy estimates and warnings of the page's header."""
    metrics = data.metrics
    items = {
        f"rows of {run.data.X.shape[1]:,} features": f"{run.n_rows:,}",
        "clusters" if run.n_clusters else "classes": f"{len(data.class_names):,}",
    }
    if run.labels:
        items["labels given"] = f"{len(run.labels):,}"
        if len(run.labels.outside):
            items[f'marked "{NONE_OF_THESE}"'] = f"{len(run.labels.outside):,}"
    if data.totals.n_unreached:
        items["rows that no label reaches"] = f"{data.totals.n_unreached:,}"
    if metrics and metrics.estimate is not None:
        interval = ", likely {:.0%} to {:.0%}".format(*metrics.range) if metrics.range else ""
        items[f"estimated accuracy{interval}"] = f"{metrics.estimate:.0%}"
    if metrics and metrics.baseline is not None:
        items["estimated accuracy from the labels alone"] = f"{metrics.baseline:.0%}"
    cards = (make_tag("div", make_tag("dt", k), make_tag("dd", v)) for k, v in items.items())
    yield make_tag("dl", *cards)
    for text in metrics.notes if metrics else ():
        yield make_tag("p", text, class_="warning")


def render_novel_classes(run: StoredRun, data: ReportData) -> Elements:
    """Yield the number of novel rows, and representative rows of each candidate novel class."""
    if not (data.metrics and (n_novel := data.metrics.n_unfamiliar)):
        return
    groups = data.metrics.missing_groups
    fraction = n_novel / (data.totals.n_inferred.sum() + data.totals.n_unreached)
    yield make_note(
        f"Unlabelled rows that are unlike every labelled class: {n_novel:,} ({fraction:.0%}). "
        f"Even where no class is missing, about {FALSE_POSITIVE_RATE:.0%} look so. ",
        "These groups of them may be classes without a label. Read a group's rows, then label "
        f'them with a new class, with a class that you have, or as "{NONE_OF_THESE}".'
        if groups
        else "No group was found among them, which does not show that no class is missing: "
        "one that is small, or close to a labelled class, goes unseen. Rows that were skipped "
        "for fitting no class are a better clue.",
    )
    if not groups:
        return
    header, cells = make_row_cells(run, [index for group in groups for index in group["rows"]])
    titles = (
        "" if position else make_tag("strong", f"{number}: about {group['size']:,} rows")
        for number, group in enumerate(groups, 1)
        for position in range(len(group["rows"]))
    )
    rows = ([title, *row] for title, row in zip(titles, cells, strict=True))
    yield make_table(["Group", *header], rows, 1 + len(header))


def render_classes(run: StoredRun, data: ReportData) -> Elements:
    """Yield a table of the classes by increasing expected precision, or else mean confidence."""
    n_classes, totals = len(data.class_names), data.totals
    precision = data.metrics.per_class if data.metrics else [None] * n_classes
    confidence = totals.confidence_sums / np.maximum(totals.n_inferred, 1)
    sort_keys = [confidence[c] if p is None else p for c, p in enumerate(precision)]
    codes = np.lexsort((confidence, np.array(sort_keys)))[:MAX_CLASSES]
    means = (float(confidence[c]) if totals.n_inferred[c] else None for c in codes)
    columns: dict[str, list[str]] = {
        "Name": [make_class_cell(data, c) for c in codes],
        "Rows": [f"{totals.class_sizes[c]:,}" for c in codes],
        "Mean confidence": [format_percent(mean) for mean in means],
    }
    if run.labels:
        n_labels = np.bincount(run.labels.codes, minlength=n_classes)
        columns["Labels"] = [f"{n_labels[c]:,}" for c in codes]
    text = "Weakest first" + f", {MAX_CLASSES} of {n_classes:,}" * (n_classes > MAX_CLASSES) + "."
    if not run.n_clusters:
        title, meaning = "Expected right", "of the rows given a class that should truly be of it"
        columns[title] = [make_bar(precision[c]) for c in codes]
        text += f' "{title}" is the share {meaning}; few labels make it rough.'
    yield make_note(text)
    yield make_table(list(columns), zip(*columns.values(), strict=True))


def render_confused_pairs(run: StoredRun, data: ReportData) -> Elements:
    if not (pairs := [pair for pair in data.totals.find_confused_pairs() if pair[2] >= 1]):
        return
    yield make_note(
        "Rows given one class that may be of the other: expected from the probabilities of the "
        "runners-up, not measured. Label more rows of such a pair, or merge it."
    )
    rows = ((make_class_cell(data, a), make_class_cell(data, b), f"{n:,.0f}") for a, b, n in pairs)
    yield make_table(["Class", "Confused with", "Rows"], rows, 2)


def render_margins(run: StoredRun, data: ReportData) -> Elements:
    """Yield the histogram of a clustering's assignment margins."""
    if run.n_clusters and (counts := data.totals.histogram).any():
        yield make_note("How clearly each row belongs to its cluster: a margin, not a probability.")
        yield charts.plot_histogram(counts.reshape(N_HISTOGRAM_BINS, -1).sum(axis=1))


def render_coverage(run: StoredRun, data: ReportData) -> Elements:
    """Yield a labelling's precision-coverage curve, and its values at `LISTED_THRESHOLDS`."""
    counts, coverage, precision = data.totals.compute_coverage()
    if run.n_clusters or not counts.any():
        return
    yield make_note(
        "The share of accepted rows that is right, as expected from their confidence, not "
        "measured. To certify a threshold, label the rows of ",
        make_tag("code", "dasklrr suggest --audit"),
        " and pass them to ",
        make_tag("code", "dasklrr evaluate"),
        ".",
    )
    yield charts.plot_coverage(coverage[counts > 0], precision[counts > 0])
    rows = (
        (f"{THRESHOLDS[i]:g}", f"{counts[i]:,}", *map(format_percent, (coverage[i], precision[i])))
        for i in map(int, np.searchsorted(THRESHOLDS, LISTED_THRESHOLDS))
        if counts[i]
    )
    yield make_table(["Confidence from", "Rows", "Of the unlabelled", "Expected right"], rows)


def render_map(run: StoredRun, data: ReportData) -> Elements:
    """Yield the t-SNE scatter plot, and a legend of the classes whose captions do not fit."""
    if (sample := data.sample) is None:
        return
    groups, captions = data.metrics.missing_groups if data.metrics else [], []
    for number, group in enumerate(groups, 1):
        members = np.flatnonzero(np.isin(sample.row_indices, group["rows"]))
        captions.append(Caption(f"group {number}?", members, "group"))
    codes, counts = np.unique(sample.codes, return_counts=True)
    codes = codes[np.argsort(-counts, kind="stable")][:MAX_CLASSES]
    for code in codes:
        is_member = sample.codes == code
        is_inlier = is_member & ~sample.is_novel  # novel rows may belong to another class
        members = np.flatnonzero(is_inlier if is_inlier.any() else is_member)
        captions.append(Caption(data.get_class_name(code), members, "name"))
    tooltips = make_tooltips(run, sample.row_indices, list(map(data.get_class_name, sample.codes)))
    figure, is_drawn = plot_scatter(sample, tooltips, captions)
    yield make_note(
        f"{len(sample.row_indices):,} rows, with similar ones close together (t-SNE). "
        "Point at a dot to see its row."
        + " Ringed dots have a given label." * bool(sample.is_annotated.any())
        + " Hollow dots are unlike every labelled class." * bool(sample.is_novel.any())
    )
    yield figure
    if len(omitted := codes[~np.array(is_drawn[len(groups) :])][:MAX_LEGEND_ENTRIES]):
        entries = (make_class_cell(data, code) for code in omitted)
        yield make_tag("p", "No room on the map for:", *entries, class_="legend")


def render_label_errors(run: StoredRun, data: ReportData) -> Elements:
    """Yield the labels that contradict their out-of-fold prediction, by error probability."""
    if not isinstance(job := run.result, LabellingJob) or not (labels := run.labels):
        return
    probability, predicted = job.labelling.suspicion, job.labelling.suggested
    is_contradicted = (predicted >= 0) & (predicted != labels.codes)
    flagged = np.flatnonzero(is_contradicted & (probability >= MIN_ERROR_PROBABILITY))
    yield make_note(
        f"Checked: {np.count_nonzero(~np.isnan(probability)):,} of {len(labels):,} labels. "
        f"The other labels point to another class for {len(flagged):,} of them, "
        f"with a chance of {MIN_ERROR_PROBABILITY:.0%} or more that the given one is wrong."
    )
    if not len(listed := flagged[np.argsort(-probability[flagged], kind="stable")][:MAX_LISTED]):
        return
    header, rows = make_row_cells(run, labels.rows[listed])
    for row, i in zip(rows, map(int, listed), strict=True):
        row += (make_class_cell(data, code) for code in (labels.codes[i], predicted[i]))
        row.append(make_bar(probability[i]))
    header += ["Given", "Suggested", "Chance of being wrong"]
    yield make_table(header, rows, len(header) - 1)


def render_outliers(run: StoredRun, data: ReportData) -> Elements:
    scores, row_indices, codes = zip(*data.totals.outliers, strict=True)
    median = data.median_outlier_score
    yield make_note(f"The rows that fit least. A typical row scores {median:.3g}.")
    header, rows = make_row_cells(run, row_indices)
    for row, code, score in zip(rows, codes, scores, strict=True):
        row += make_class_cell(data, code), make_bar(score / (scores[0] or 1), format_number(score))
    header += ["Cluster" if run.n_clusters else "Class", "Score"]
    yield make_table(header, rows, len(header) - 1)
