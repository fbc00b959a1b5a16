"""From no labels to a certified table, on the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dasklrr import pipeline
from dasklrr.cli import main
from dasklrr.cli.summaries import render_summary

TRUTH = np.arange(900) % 3
NAMES = np.array(["cat", "dog", "fox"])
LABEL = "label data.csv --out out.csv --show text --representation neighbors --labels"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X = 3.2 * np.eye(3, 6)[TRUTH] + np.random.default_rng(0).normal(size=(900, 6))
    ids, text = ([form.format(i) for i in range(900)] for form in ("r{}", '=a; "b",\n\a{}'))
    pd.DataFrame(X).add_prefix("x").assign(id=ids, text=text).to_csv("data.csv", index=False)

    def run_command(line, code=0):
        exit_status, output = main([*line.split(), "--json"]), capsys.readouterr()
        assert exit_status == code, output.err
        return output.err if code else json.loads(output.out)

    return run_command


def get_row_indices(table):
    return table.id.str[1:].astype(int).to_numpy()


def fill_labels(name, blank=0):
    """Label all but the first `blank` rows of the suggestions in the file `name`."""
    is_csv = name.endswith(".csv")
    table = (pd.read_csv if is_csv else pd.read_excel)(name)
    table["label"] = [""] * blank + NAMES[TRUTH[get_row_indices(table)]].tolist()[blank:]
    (table.to_csv if is_csv else table.to_excel)(name, index=False)
    return table


def write_labels(name, labels):
    Path(name).write_text("id,label\n" + "".join(f"r{r},{a}\n" for r, a in labels.items()))


@pytest.fixture
def labelled(run):
    write_labels("y.csv", dict(enumerate(NAMES[TRUTH[:30]])))
    assert run(f"{LABEL} y.csv")["changes"] is None


def test_cold_start_label_audit_and_evaluate_produce_accepted_rows(run, each_executor):
    run("suggest data.csv --count 15 --out first.csv --show text")
    assert sorted(path.name for path in Path().iterdir()) == [
        ".first.csv.dasklrr",
        "data.csv",
        "first.csv",
    ]
    first = fill_labels("first.csv")
    assert first.text.tolist() == [f'\'=a; "b",\n {row}' for row in get_row_indices(first)]
    assert run(f"{LABEL} first.csv")["n_classes"] == 3
    assert "not a random sample" in run("evaluate --store out.zarr --labels first.csv", 1)

    run("suggest --store out.zarr --audit --count 400 --out audit.xlsx")
    audit = fill_labels("audit.xlsx")
    assert list(audit) == ["id", "label", "text", "picked_as"]
    result = run("evaluate --store out.zarr --labels audit.xlsx --precision 0.9 --out final.csv")
    table = pd.read_csv("final.csv")
    before, audited = pd.read_csv("out.csv"), get_row_indices(audit)
    pd.testing.assert_frame_equal(
        table.drop(columns="accepted").drop(audited), before.drop(audited)
    )
    assert table.label[audited].tolist() == audit.label.tolist()
    assert set(table.status[audited]) == {"given"}
    assert (table.label != table.runner_up).all()
    is_correct, is_confident = (
        before.label == NAMES[TRUTH],
        before.confidence >= result["threshold"],
    )
    assert (result["n_checked"], result["accuracy"]) == (400, is_correct[audited].mean())
    assert table.accepted.equals((table.status == "given") | is_confident)
    assert result["coverage"] == is_confident[before.status == "inferred"].mean() > 0.5
    assert is_correct[is_confident].mean() >= 0.9
    assert "at least 90% of them are right" in render_summary("evaluate", result)


def test_rerun_applies_corrections_and_skips_and_reports_changes(run, labelled):
    before = pd.read_csv("out.csv")
    run("suggest --store out.zarr --count 10 --out next.csv")
    suggested = get_row_indices(fill_labels("next.csv", blank=4))
    out_of_class, owl = np.setdiff1d(range(30, 900), suggested)[:2]
    write_labels(
        "more.csv", {0: "None of These", 1: "cat", 2: "", out_of_class: "none of these", owl: "owl"}
    )
    summary = run(f"{LABEL} y.csv next.csv more.csv")
    assert any(
        "corrects 2 of the labels" in text and "'r1'" in text for text in summary["warnings"]
    )
    table = pd.read_csv("out.csv")
    assert table.label[[0, 1, 2, out_of_class]].tolist() == [
        "none of these",
        "cat",
        "fox",
        "none of these",
    ]
    assert (set(table.status[[0, out_of_class]]), table.unfamiliar[[0, out_of_class]].all()) == (
        {"given"},
        True,
    )
    assert table.unfamiliar.equals(table.novelty > 0)
    n_changed = int(((before.label != table.label) & (table.status != "given")).sum())
    assert summary["changes"] == {
        "n_new_labels": 8,
        "n_corrected_labels": 2,
        "n_removed_labels": 0,
        "new_classes": ["owl"],
        "removed_classes": [],
        "n_changed_rows": n_changed,
    }
    assert n_changed > 0
    assert (summary["n_classes"], summary["n_none_of_these"], summary["n_skipped"]) == (4, 2, 4)
    assert "8 new labels, 2 corrected labels, 1 new class (owl)" in render_summary("label", summary)

    run("suggest --store out.zarr --count 900 --out rest.csv")
    remaining = np.setdiff1d(range(30, 900), [*suggested, out_of_class, owl])
    assert sorted(get_row_indices(pd.read_csv("rest.csv"))) == remaining.tolist()


def test_blanks_in_an_ordinary_label_file_are_not_skipped(run):
    write_labels("y.csv", {row: NAMES[TRUTH[row]] * (row < 30) for row in range(900)})
    assert run(f"{LABEL} y.csv")["n_skipped"] == 0


def test_evaluate_reports_excluded_rows_and_does_not_overwrite_inputs(run, labelled):
    run("suggest --store out.zarr --audit --count 30 --out audit.csv")
    run("suggest --store out.zarr --count 5 --out next.csv")
    audit = fill_labels("audit.csv", blank=1)
    chosen = fill_labels("next.csv").query("id not in @audit.id")
    pd.concat([audit, chosen]).to_csv("mixed.csv", index=False)
    result = run("evaluate --store out.zarr --labels y.csv mixed.csv --out final.csv")
    assert (result["n_checked"], result["set_aside"][:2]) == (29, ["r0", "r1"])
    assert all(repr(id_) in str(result["warnings"]) for id_ in (audit.id[0], chosen.id.iloc[0]))
    assert "nothing can be certified: 30 of the 60 rows to check were used" in render_summary(
        "evaluate", result
    )
    assert pd.read_csv("final.csv").accepted.sum() == 59

    chosen.drop(columns="picked_as").to_csv("old.csv", index=False)
    assert "not a random sample" in run("evaluate --store out.zarr --labels old.csv", 1)
    assert "input" in run("evaluate --store out.zarr --labels audit.csv --out audit.csv", 1)


def test_suggest_reports_missing_or_invalid_arguments(run, labelled):
    assert "needs DATA" in run("suggest", 1)
    assert "finished run" in run("suggest data.csv --audit", 1)
    assert "with --show" in run("suggest --store out.zarr --show x0", 1)
    assert "may hold labels" in run("suggest data.csv --show text --out y.csv", 1)
    shutil.rmtree("out.zarr")
    run("suggest data.csv --show text --store out.zarr --count 4 --out a.csv")
    run("suggest --store out.zarr --count 4 --out b.csv")
    assert Path("a.csv").read_bytes() == Path("b.csv").read_bytes()


def test_novel_class_is_reported_with_passthrough_text(run):
    table = pd.read_csv("data.csv")
    table.loc[TRUTH == 2, "x2"] += 3
    table.to_csv("data.csv", index=False)
    write_labels("y.csv", {row: NAMES[TRUTH[row]] for row in range(60) if TRUTH[row] < 2})
    summary = run(f"{LABEL} y.csv")
    ids = summary["missing_groups"][0]["ids"]
    assert {TRUTH[int(id_[1:])] for id_ in ids} == {2}
    assert f'{ids[0]} "=a; "b", {ids[0][1:]}"' in render_summary("label", summary)


EVALUATE = "evaluate --store out.zarr --precision 0.9 --labels"


@pytest.fixture
def audit(run, labelled):
    run("suggest --store out.zarr --audit --count 300 --out audit.csv")
    return fill_labels("audit.csv")


def test_audit_used_for_training_certifies_nothing(run, audit):
    audit[:60].to_csv("taught.csv", index=False)
    run(f"{LABEL} y.csv taught.csv")
    assert "older than this model" in run(f"{EVALUATE} audit.csv", 1)
    audit[["id", "label"]].to_csv("plain.csv", index=False)
    result = run(f"{EVALUATE} plain.csv")
    assert (result["threshold"], "chance explains" in result["reason"]) == (None, True)
    for count in (700, 900):
        write_labels(
            "gold.csv",
            dict(enumerate(NAMES[TRUTH[:count]]))
            | dict(zip(get_row_indices(audit), audit.label, strict=True)),
        )
        result = run(f"{EVALUATE} gold.csv")
        assert (result["threshold"] is not None, len(result["set_aside"])) == (True, 90)


def test_skipped_rows_count_as_errors_but_an_unreviewed_suffix_does_not(run, audit):
    audit[["id"]].assign(label=audit.label.mask(audit.index % 4 == 0)).to_csv("a.csv", index=False)
    result = run(f"{EVALUATE} a.csv")
    assert (result["n_checked"], result["threshold"]) == (225, None)
    assert "75 skipped rows" in result["reason"]
    assert f"r{get_row_indices(audit)[::4].min()}" in result["warnings"][0]
    audit[["id"]].assign(label=audit.label[:225]).to_csv("a.csv", index=False)
    result = run(f"{EVALUATE} a.csv")
    assert result["threshold"] is not None
    assert "not reached" in result["warnings"][0]


def test_a_larger_audit_extends_a_smaller(run, audit):
    run("suggest --store out.zarr --audit --count 400 --out more.csv")
    assert fill_labels("more.csv", blank=300).id[:300].equals(audit.id)
    result = run(f"{EVALUATE} audit.csv more.csv")
    assert (result["n_checked"], result["warnings"]) == (400, [])


def test_audited_rows_keep_a_class_that_the_model_lacks(run, audit):
    audit.loc[:1, "label"] = ["owl", "none of these"]
    audit.to_csv("audit.csv", index=False)
    result = run(f"{EVALUATE} audit.csv --out final.csv")
    assert pd.read_csv("final.csv").label[get_row_indices(audit)].tolist() == audit.label.tolist()
    assert result["per_class"][-1]["class"] == "none of these"


def test_no_command_overwrites_annotations(run, audit):
    audit[["id", "label"]].to_parquet("plain.parquet")
    Path("latin.csv").write_bytes("id,label,picked_as\nr1,é,random\n".encode("cp1252"))
    others = "propagate --store out.zarr", "predict data.csv --store out.zarr"
    for command in (f"{EVALUATE} y.csv", f"{LABEL} y.csv", *others):
        for name in ("audit.csv", "plain.parquet", "latin.csv"):
            assert "may hold labels" in run(f"{command} --out {name}", 1)
    audit.assign(label="", mine=audit.label).to_csv("notes.csv", index=False)
    notes = Path("notes.csv").read_bytes()
    assert "was moved" in run("suggest --store out.zarr --out notes.csv")["warnings"][0]
    assert [path.read_bytes() for path in Path().glob("notes.backup-*.csv")] == [notes]


def test_cold_start_does_not_modify_a_finished_run(run, labelled):
    before = pipeline.status("out.zarr")
    assert "holds a run" in run("suggest data.csv --show text --store out.zarr")["warnings"][0]
    assert pipeline.status("out.zarr") == before


def test_entirely_skipped_table_requires_other_labels(run, labelled):
    pipeline.suggest("out.zarr", 5, "next.csv")
    write_labels("blank.csv", {40: ""})
    assert run(f"{LABEL} next.csv y.csv blank.csv")["n_skipped"] == 5
    for files in ("next.csv", "next.csv blank.csv"):
        assert "has no labels" in run(f"{LABEL} {files}", 1)
        assert "label" in run(f"{EVALUATE} {files}", 1)
