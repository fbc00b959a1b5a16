import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from dasklrr import pipeline
from dasklrr.cli.report import write_report
from dasklrr.errors import InputError, StoreError
from dasklrr.report import report_data
from dasklrr.report.scatter import Caption, plot_scatter
from dasklrr.report.tsne import compute_tsne

pytestmark = pytest.mark.filterwarnings("ignore::dasklrr.errors.DasklrrWarning")

NAMES = ['<img src=x onerror="document.title=1">', "</title></svg><b>R&D", "猫"]
OUTLIER_ID = "<script>document.title=1</script>"


class Page(HTMLParser):
    """The tags of a page, and the text and the tables' lines of each section."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.text, self.section = [], {"": []}, ""
        self.tables, self.cell = {}, None
        self.feed(markup)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))
        if name == "section":
            self.section = dict(attributes)["id"]
        if name == "tr":
            self.tables.setdefault(self.section, []).append([])
        if name in ("td", "th"):
            self.cell = self.tables[self.section][-1]
            self.cell.append("")

    def handle_endtag(self, name):
        if name in ("td", "th"):
            self.cell = None

    def handle_data(self, text):
        self.text.setdefault(self.section, []).append(text)
        if self.cell:
            self.cell[-1] += text

    def get_table(self, section):
        return pd.DataFrame(self.tables[section][1:], columns=self.tables[section][0])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Three labelled blobs and an unlabelled one; row 1 is mislabelled and row 50 an outlier."""
    directory = tmp_path_factory.mktemp("report")
    blob = np.repeat(np.arange(4), 60)
    X = 12 * np.eye(6)[blob] + np.random.default_rng(0).normal(size=(240, 6))
    X[50, 5] += 9
    X[20:25] = X[19]
    ids = np.array([OUTLIER_ID if i == 50 else f"r{i}" for i in range(240)])
    text = [f"<b>text</b> {i}" + " and more" * 1000 * (i == 1) for i in range(240)]
    frame = pd.DataFrame(X).add_prefix("f").assign(id=ids, text=text)
    frame.to_csv(directory / "data.csv", index=False)
    labels = {ids[i]: NAMES[blob[i]] for i in range(180) if i % 60 < 10} | {"r1": NAMES[2]}
    pd.Series(labels, name="label").rename_axis("id").to_csv(directory / "labels.csv")
    settings = {"representation": "neighbors", "scaling": "none", "show": ["text"]}
    pipeline.label(
        directory / "data.csv", directory / "labels.csv", directory / "out.csv", **settings
    )
    write_report(directory / "out.zarr", directory / "report.html")
    return directory


def read_page(path):
    return Page(path.read_text("utf-8"))


def parse_numbers(cells):
    return [float(cell.rstrip("%").replace(",", "")) for cell in cells]


@pytest.fixture(scope="module")
def overlapping(tmp_path_factory):
    """The page, table and probabilities of four classes, of which the last two overlap.

    The last two rows are annotated as out-of-class.
    """
    directory, blob = tmp_path_factory.mktemp("overlapping"), np.arange(600) % 4
    centers = np.array([[-9, 0, 0], [0, 9, 0], [0, 0, 0], [1.5, 0, 0]])
    np.save(directory / "X.npy", centers[blob] + np.random.default_rng(0).normal(size=(600, 3)))
    labels = "".join(f"{row},class_{'abcd'[blob[row]]}\n" for row in range(60))
    (directory / "labels.csv").write_text(
        f"id,label\n{labels}598,none of these\n599,none of these\n"
    )
    settings = {"representation": "neighbors", "scaling": "none"}
    pipeline.label(directory / "X.npy", directory / "labels.csv", directory / "out.csv", **settings)
    write_report(directory / "out.zarr", directory / "report.html")
    labelling = pipeline.open_run(directory / "out.zarr").result.labelling
    return read_page(directory / "report.html"), pd.read_csv(directory / "out.csv"), labelling


def test_page_agrees_with_the_result_table(directory):
    page, table = read_page(directory / "report.html"), pd.read_csv(directory / "out.csv")
    classes = page.get_table("classes").set_index("Name").loc[NAMES]
    assert parse_numbers(classes.Rows) == list(table.label.value_counts()[NAMES])
    means = table[table.status == "inferred"].groupby("label").confidence.mean()[NAMES]
    assert parse_numbers(classes["Mean confidence"]) == pytest.approx(list(100 * means), abs=0.06)
    assert page.text[""][page.text[""].index("rows that no label reaches") + 1] == "60"
    assert table.id[table.outlier.idxmax()] == OUTLIER_ID
    assert page.tables["outliers"][1][:2] == [OUTLIER_ID, "<b>text</b> 50"]
    id_, text, given, suggested, _ = page.tables["suspects"][1]
    assert (id_, given, suggested) == ("r1", NAMES[2], NAMES[0])
    assert text.startswith("<b>text</b> 1 and more")
    assert len(text) < 300
    assert min(parse_numbers(page.get_table("suspects")["Chance of being wrong"])) >= 20
    assert {"model", "map", "graph", "coverage", "convergence", "time"} <= set(page.text)


def test_unlabelled_blob_is_reported_as_a_novel_class(directory):
    page = read_page(directory / "report.html")
    groups = page.get_table("missing")
    assert list(groups.Group) == ["1: about 60 rows", "", ""]
    assert all(int(id_[1:]) >= 180 for id_ in groups.Id)
    assert list(groups.text) == [f"<b>text</b> {id_[1:]}" for id_ in groups.Id]
    assert {"group 1?", *NAMES[1:]} <= set(page.text["map"])


def test_classes_are_sorted_by_precision_and_confusion_matches_probabilities(overlapping):
    page, table, labelling = overlapping
    classes = page.get_table("classes")
    assert set(classes.Name[:2]) == {"class_c", "class_d"}
    assert parse_numbers(classes.Rows) == list(table.label.value_counts()[classes.Name])
    assert "599: none of these" in page.text["map"]
    expected = sorted(100 * value for value in labelling.metrics.per_class)
    assert parse_numbers(classes["Expected right"]) == pytest.approx(expected, abs=0.06)
    pair = ["class_c", "class_d"]
    is_confused = (table.status == "inferred") & table.label.isin(pair) & table.runner_up.isin(pair)
    rows = labelling.probabilities.gather()[is_confused, 2:].min(axis=1).sum()
    assert page.tables["confused"][1] == [*pair, f"{rows:.0f}"]


def test_coverage_matches_thresholding_the_result_table(overlapping, directory):
    with_unreached = read_page(directory / "report.html"), pd.read_csv(directory / "out.csv")
    for page, table in (overlapping[:2], with_unreached):
        unlabelled = table[table.status != "given"]
        assert len(page.tables["coverage"]) > 3
        for threshold, *values in map(parse_numbers, page.tables["coverage"][1:]):
            kept = unlabelled.confidence[
                unlabelled.label.notna() & (unlabelled.confidence >= threshold)
            ]
            expected = [len(kept), 100 * len(kept) / len(unlabelled), 100 * kept.mean()]
            assert values == pytest.approx(expected, abs=0.06)


def test_captions_are_at_the_density_peak_and_do_not_overlap():
    coordinates = np.array([[0, 0], [1, 1], [0.5, 0.5], [0.5, 0.5]])
    flags = np.zeros(4, bool)
    sample = report_data.EmbeddedSample(np.arange(4), np.zeros(4, int), flags, flags, coordinates)
    names = [Caption(f"name {i}", np.array([0, 2, 3]), "name") for i in range(9)]
    figure, is_drawn = plot_scatter(sample, [""] * 4, names)
    tags = Page(figure).tags
    dot = [attributes for name, attributes in tags if name == "circle"][2]
    texts = [attributes for name, attributes in tags if name == "text"]
    assert 1 < len(texts) == sum(is_drawn) < len(names)
    assert {text["x"] for text in texts} == {dot["cx"]}
    assert np.diff(sorted(float(text["y"]) for text in texts)).min() > int(
        dict(tags)["svg"]["font-size"]
    )


def test_page_has_no_external_resources_or_local_paths(directory):
    tags = read_page(directory / "report.html").tags
    assert not {"script", "img", "b", "link"} & {name for name, _ in tags}
    links = [
        attributes[key] for _, attributes in tags for key in ("src", "href") if key in attributes
    ]
    assert [link[:14] for link in links] == ["data:image/png"]
    assert str(directory) not in (directory / "report.html").read_text("utf-8")


def test_adjacency_heatmap_is_block_diagonal(directory):
    heatmap = report_data.collect_report_data(pipeline.open_run(directory / "out.zarr")).heatmap
    same = heatmap.codes[:, None] == heatmap.codes
    assert heatmap.intra_class_fraction == pytest.approx(
        heatmap.weights[same].sum() / heatmap.weights.sum()
    )
    assert heatmap.intra_class_fraction > 0.95


def test_sample_sizes_are_bounded(directory, tmp_path, monkeypatch):
    for name, value in {
        "TSNE_SAMPLE_SIZE": 30,
        "TSNE_LABEL_SAMPLE_SIZE": 5,
        "EDGE_SAMPLE_SIZE": 400,
    }.items():
        monkeypatch.setattr(report_data, name, value)
    data = report_data.collect_report_data(pipeline.open_run(directory / "out.zarr"))
    assert 30 <= len(data.sample.row_indices) <= 35
    assert len(data.heatmap.weights) < 100


def test_tsne_preserves_cluster_neighborhoods():
    group = np.repeat(np.arange(5), 40)
    points = 6 * np.eye(20)[group] + np.random.default_rng(0).normal(size=(200, 20))
    distances = cdist(*[compute_tsne(points.astype(np.float32))] * 2) + np.diag([np.inf] * 200)
    assert np.mean(group[distances.argmin(axis=1)] == group) > 0.97


def test_clustering_report_omits_labelling_sections(directory, tmp_path):
    settings = {"representation": "lrr", "rank": 4, "ignore_columns": ["text"]}
    pipeline.cluster(directory / "data.csv", 4, tmp_path / "out.csv", **settings)
    write_report(tmp_path / "out.zarr", tmp_path / "page.html")
    page = read_page(tmp_path / "page.html")
    assert "Clusters of data.csv" in page.text[""]
    assert not {"suspects", "confused", "coverage"} & set(page.text)
    assert "relative duality gap" in page.text["convergence"]
    sizes = pd.read_csv(tmp_path / "out.csv").label.value_counts().sort_index()
    assert list(page.get_table("classes").sort_values("Name").Rows) == list(map(str, sizes))


@pytest.mark.parametrize("X", [np.eye(3), np.ones((12, 2))], ids=["three rows", "equal rows"])
def test_degenerate_runs_render_without_nan(X, tmp_path):
    np.save(tmp_path / "X.npy", X)
    (tmp_path / "labels.csv").write_text("id,label\n0,a\n1,b\n")
    pipeline.label(tmp_path / "X.npy", tmp_path / "labels.csv", tmp_path / "out.csv")
    write_report(tmp_path / "out.zarr", tmp_path / "page.html")
    page = read_page(tmp_path / "page.html")
    assert {"a", "b"} <= set(page.text["classes"])
    assert not any(value == "nan" for _, attributes in page.tags for value in attributes.values())


def test_wrong_suffix_and_unfinished_run_raise(directory, tmp_path):
    with pytest.raises(InputError, match=r"\.html"):
        write_report(directory / "out.zarr", directory / "labels.csv")
    pipeline.ingest(directory / "data.csv", store=tmp_path / "run.zarr", show=["text"])
    with pytest.raises(StoreError, match="not finished"):
        write_report(tmp_path / "run.zarr", tmp_path / "page.html")


def test_page_renders_in_chromium_without_console_errors(directory, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--enable-logging=stderr",
        "--dump-dom",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        chromium,
        *flags,
        f"--user-data-dir={tmp_path}",
        (directory / "report.html").as_uri(),
    ]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=90, check=True)
    page = Page(process.stdout)
    assert re.search("<title>(.*?)</title>", process.stdout)[1] == "Labels of data.csv"
    assert set(NAMES) == set(page.get_table("classes").Name)
    assert f"{OUTLIER_ID}: {NAMES[0]}\n<b>text</b> 50" in page.text["map"]
    assert [name for name, _ in page.tags].count("circle") == 240
    assert "CONSOLE" not in process.stderr
