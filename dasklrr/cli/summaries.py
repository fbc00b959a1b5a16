"""Text rendering of a command's summary. `--json` prints the summary itself."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from dasklrr.cli.arguments import format_flags
from dasklrr.store.job_state import format_local_time
from dasklrr.types import Json

#: A title and its text.
type Line = tuple[str, str]

MAX_CANDIDATES = 3
MAX_LISTED = 5
MAX_TEXT_LENGTH = 60


def render_summary(command: str, summary: Json) -> str:
    """Return the `summary` of `command` as two aligned columns."""
    if command == "status":
        lines = list(_describe_status(summary))
    elif command == "evaluate":
        lines = [*_describe_evaluation(summary), *_describe_paths(summary)]
    elif "stages" in summary:
        lines = [
            *_describe_job(summary),
            _describe_stages(summary["stages"]),
            *_describe_paths(summary),
        ]
    else:
        lines = [(key.removeprefix("n_"), _format_value(value)) for key, value in summary.items()]
    width = max(len(name) for name, _ in lines)
    return "\n".join(escape_control_characters(f"{name:<{width}}  {text}") for name, text in lines)


def escape_control_characters(text: str) -> str:
    """Escape the non-printable characters of `text`, which a terminal could interpret."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_value, value))
    return f"{value:,}" if type(value) is int else str(value)


def _format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def _describe_job(summary: Json) -> Iterator[Line]:
    rows = _format_count(summary["n_rows"], "row")
    data = f"{rows} of {_format_count(summary['n_features'], 'feature')}"
    if n_labels := summary["n_labels"]:
        classes = _format_count(summary["n_classes"], "class")
        data += f", {_format_count(n_labels, 'label')} in {classes}"
    if summary.get("n_none_of_these"):
        data += f', {summary["n_none_of_these"]:,} marked "none of these"'
    if summary.get("n_skipped"):
        data += f", {summary['n_skipped']:,} skipped"
    yield "data", data
    if summary.get("n_zero_rows"):
        count = _format_count(summary["n_zero_rows"], "zero vector")
        yield "missing", f"{count}: unfamiliar, with confidence 0 and no inferred label"
    if changes := summary.get("changes"):
        yield "since last", _format_changes(changes)
    if summary["settings"]:
        yield "fixed", ", ".join(f"{name}={value}" for name, value in summary["settings"].items())
    selection = summary.get("choice") or {}
    if "recipe" in summary:
        yield "model", selection.get("chosen") or summary["recipe"]["representation"]
    yield from _describe_selection(selection)
    yield from _list_lines("no class?", map(_format_novel_class, summary.get("missing_groups", [])))
    if solver := summary.get("solver"):
        rank = f"rank {summary['rank']}, " * (summary["rank"] is not None)
        yield "solver", rank + _format_convergence(solver)
    if "recall" in summary:
        is_precomputed = summary["recipe"]["affinity"] == "precomputed"
        graph = "as given" if is_precomputed else f"recall of neighbours {summary['recall']:.3g}"
        if "n_components" in summary:
            graph = f"{_format_count(summary['n_components'], 'component')}, {graph}"
        yield "graph", graph
    if propagation := summary.get("propagation"):
        convergence = _format_convergence(propagation)
        yield "propagation", f"{summary['n_unreached']:,} unreached, {convergence}"
    if cut := summary.get("cut"):
        clusters = _format_count(summary["n_clusters"], "cluster")
        yield "cut", f"{clusters}, {_format_convergence(cut)}"
    for url in summary["repaired"]:
        yield "repaired", f"{url} was missing or damaged, so its stage was computed again"


def _list_lines(title: str, texts: Iterable[str]) -> Iterator[Line]:
    """Yield the first `MAX_LISTED` of `texts`, with `title` on the first line only."""
    for index, text in enumerate(islice(texts, MAX_LISTED)):
        yield title * (index == 0), text


def _format_changes(changes: Json) -> str:
    kinds = {kind: changes[f"n_{kind}_labels"] for kind in ("new", "corrected", "removed")}
    parts = [_format_count(count, f"{kind} label") for kind, count in kinds.items() if count]
    for kind in ("new", "removed"):
        if names := changes[f"{kind}_classes"]:
            listed = _format_value(names[:MAX_LISTED]) + ", ..." * (len(names) > MAX_LISTED)
            parts += [f"{_format_count(len(names), f'{kind} class')} ({listed})"]
    changed_rows = f"{_format_count(changes['n_changed_rows'], 'unlabelled row')} changed class"
    return f"{', '.join(parts) or 'the same labels'}; {changed_rows}"


def _format_novel_class(group: Json) -> str:
    examples = group["ids"][:3]
    if texts := next(iter(group["shown"].values()), None):
        pairs = zip(examples, map(_truncate_text, texts), strict=False)
        examples = [f'{id_} "{text}"' for id_, text in pairs]
    size = _format_count(group["size"], "similar row")
    return f"about {size} are far from every label and may be a new class: {', '.join(examples)}"


def _truncate_text(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[: MAX_TEXT_LENGTH - 3]}..."


def _describe_evaluation(summary: Json) -> Iterator[Line]:
    checked = _format_count(summary["n_checked"], "row")
    if summary["set_aside"]:
        checked += f"; {len(summary['set_aside']):,} more set aside, as they were used in the fit"
    yield "checked", checked
    low, high = summary["interval"]
    yield "accuracy", f"{summary['accuracy']:.1%} ({low:.1%} to {high:.1%}, with 95% confidence)"
    if summary["threshold"] is None:
        yield "accept", f"nothing can be certified: {summary['reason']}"
    else:
        rows = _format_count(summary["n_accepted"], "row")
        rows += f" ({summary['coverage']:.1%} of the unlabelled)"
        yield "accept", f"{rows}, whose confidence is at least {summary['threshold']}"
        yield "", f"with 95% confidence, at least {100 * summary['precision']:g}% of them are right"
    weak = (c for c in summary["per_class"] if c["n_right"] < max(c["n_true"], c["n_labelled"]))
    yield from _list_lines("weakest", map(_format_class_metrics, weak))
    confusions = (
        f"{pair['true']} was labelled {pair['labelled']} in {_format_count(pair['count'], 'row')}"
        for pair in summary["confused"]
    )
    yield from _list_lines("confused", confusions)


def _format_class_metrics(entry: Json) -> str:
    parts = []
    if entry["n_true"]:
        parts += ["{n_right:,} of {n_true:,} found (recall {recall:.0%})".format(**entry)]
    if entry["n_labelled"]:
        text = "{n_right:,} of {n_labelled:,} so labelled are right (precision {precision:.0%})"
        parts += [text.format(**entry)]
    return f"{entry['class']}: {', '.join(parts)}"


def _describe_selection(selection: Json) -> Iterator[Line]:
    if selection.get("reason"):
        yield "why", selection["reason"]
    for index, candidate in enumerate(selection.get("candidates", [])[:MAX_CANDIDATES]):
        accuracy = candidate.get("accuracy")
        suffix = "" if accuracy is None else f" ({accuracy:.0%} in trial)"
        yield "best tried" * (index == 0), candidate["name"] + suffix
    if weights := selection.get("weights"):
        ranked = sorted(weights.items(), key=lambda item: -item[1])
        yield "votes", ", ".join(f"{name} {w:.0%}" for name, w in ranked if w >= 0.005)
    if selection.get("estimate") is not None:
        text = f"about {selection['estimate']:.0%} of the unlabelled rows"
        if selection.get("range"):
            text += " (likely {:.0%} to {:.0%})".format(*selection["range"])
        if selection.get("baseline") is not None:
            text += f"; about {selection['baseline']:.0%} from the labels alone"
        yield "accuracy", text
    if settings := selection.get("settings"):
        is_precomputed = settings.get("affinity") == "precomputed"
        yield "to repeat", format_flags(settings) + ", with the same --graph" * is_precomputed
    for note in selection.get("notes", []):
        yield "note", note


def _format_convergence(status: Json) -> str:
    gap = "unknown" if status["gap"] is None else f"{status['gap']:.2g}"
    iterations = _format_count(status["n_iter"], "iteration")
    text = f"{status['measure']} {gap} after {iterations}"
    return text if status["converged"] else f"{text}: NOT CONVERGED"


def _describe_stages(stages: Json) -> Line:
    times = (
        f"{name} reused" if stage["reused"] else f"{name} {stage['seconds']:.1f} s"
        for name, stage in stages.items()
    )
    return "stages", ", ".join(times) or "none finished"


def _describe_paths(summary: Json) -> Iterator[Line]:
    yield "store", summary["store"]
    if summary["out"]:
        yield "table", summary["out"]


def _describe_status(record: Json) -> Iterator[Line]:
    state = record["state"]
    ago, idle = (max(time.time() - record[name], 0) for name in ("updated", "progressed"))
    if state == "silent":
        state = "most likely killed (run it again to resume)"
    elif record["stalled"]:
        state = f"alive, but no progress for {idle:,.0f} s"
    elif state == "running":
        state += f", last progress {idle:,.0f} s ago"
    began = format_local_time(record["started"])
    yield "job", f"{record['command']}: {state}; began {began}, last heard from {ago:,.0f} s ago"
    if model := record["model"]:
        finished = format_local_time(model["finished"])
        yield "serving", f"the model of {model['request']['data']}, finished {finished}"
    if now := record["now"]:
        yield "at", f"{now['stage']} {now['fraction']:.0%} {now['note']}".rstrip()
    if record["error"]:
        yield "error", record["error"]
    if record["summary"]:
        yield from _describe_job(record["summary"])
    yield _describe_stages(record["stages"])
    yield from _describe_paths(record["summary"] or {"store": record["store"], "out": None})
