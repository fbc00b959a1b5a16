"""Every ```python and ```bash example runs, page by page, and every link resolves."""

import os
import re
import runpy
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pandas as pd
import pytest

import dasklrr
from dasklrr import pipeline

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = ROOT / "docs/guide.md"


def extract_examples(page):
    return re.findall(r"^```(python|bash|sh)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Run commands in an empty directory, with this environment's programs first on the path."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def run(commands):
        done = subprocess.run(["bash", "-ec", commands], capture_output=True, text=True)
        assert done.returncode == 0, f"{commands}\n{done.stderr}"
        return done.stdout

    return run


def run_examples(page, shell):
    """Run a page's examples in order, and return what its commands printed."""
    names, printed = {}, []
    for language, code in extract_examples(page):
        exec(code, names) if language == "python" else printed.append(shell(code))
    return "".join(printed)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if extract_examples(page) and page != GUIDE],
    ids=attrgetter("name"),
)
def test_examples_run(page, shell):
    run_examples(page, shell)


def test_the_guide_finds_a_missing_class_and_certifies_rows(shell):
    for package in ("huggingface_hub", "onnxruntime", "tokenizers"):
        pytest.importorskip(package, reason=f'the guide needs {package}: pip install ".[texts]"')
    glosses = runpy.run_path(str(ROOT / "examples/glosses.py"))
    if not glosses["NOUNS"].exists():
        pytest.skip("the guide needs WordNet, from the Debian package wordnet-base")
    printed = run_examples(GUIDE, shell)
    truth = {id_: topic for id_, _, topic in glosses["load_definitions"]()}
    named = re.findall(r"may be a new class: (\w+)", printed)
    assert {"feeling", "money"} <= {truth[id_] for id_ in named}
    inferred = pd.read_csv("checked.csv").query("status != 'given'")
    accepted = inferred[inferred.accepted]
    assert len(accepted) > len(inferred) / 3
    assert (accepted.label == accepted.id.map(truth)).mean() > 0.93  # one audit in 20 may miss 0.95


def test_the_first_command_labels_digits(shell):
    """All of it but the installation, which the tests have been through already."""
    command = re.search(r"```console\n\$ (.*?)\n```", PAGES[0].read_text(), re.S)[1]
    shell(command.partition("pip install . &&")[2].replace(".venv/bin/", ""))
    assert len(Path("result.csv").read_text().splitlines()) == 1 + 1797


@pytest.mark.parametrize("page", PAGES, ids=attrgetter("name"))
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("module", [dasklrr, pipeline])
def test_public_names_are_listed_and_documented(module):
    """`help()` and the API reference find lazily imported names through `dir()`."""
    assert set(module.__all__) <= set(dir(module))
    assert all("Parameters\n" in getattr(module, name).__doc__ for name in module.__all__)
