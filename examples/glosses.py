"""The texts of docs/guide.md, and a simulated annotator.

    python examples/glosses.py write texts.csv     1,500 dictionary definitions
    python examples/glosses.py answer TABLE        fill in the column `label` of a CSV table

The definitions and their topics are those of WordNet 3.0, Copyright 2006 by Princeton University,
under the WordNet licence. They are read from Debian's package wordnet-base, or from the directory
that WNSEARCHDIR names.
"""

import argparse
import csv
import os
import random
from pathlib import Path

NOUNS = Path(os.environ.get("WNSEARCHDIR", "/usr/share/wordnet"), "data.noun")
# The number of one of WordNet's lexicographer files: its topic, and how many definitions to take.
TOPICS = {
    "05": ("animal", 260),
    "08": ("body", 200),
    "12": ("feeling", 150),
    "13": ("food", 200),
    "15": ("place", 200),
    "18": ("person", 220),
    "20": ("plant", 190),
    "21": ("money", 80),
}
OUT_OF_CLASS_TOPIC = "money"


def load_definitions():
    """Return the id, text and topic of a seeded sample of nouns of each topic."""
    if not NOUNS.exists():
        raise SystemExit(f"{NOUNS} is missing; install wordnet-base, or set WNSEARCHDIR")
    rows_by_file = {number: [] for number in TOPICS}
    for line in NOUNS.read_text("utf-8").splitlines():
        head, _, gloss = line.partition(" | ")
        if gloss and (number := head.split()[1]) in rows_by_file:
            text = gloss.partition('; "')[0].strip()  # without the examples of use
            rows_by_file[number].append((f"n{head.split()[0]}", text, TOPICS[number][0]))
    rng = random.Random(0)
    sample = [
        row for number, rows in rows_by_file.items() for row in rng.sample(rows, TOPICS[number][1])
    ]
    return rng.sample(sample, len(sample))


def write_texts(path):
    with open(path, "x", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *(row[:2] for row in load_definitions())])


def label_table(path, skipped_topics):
    """Label each row with its WordNet topic, except `skipped_topics`, which stay blank."""
    topics = {id_: topic for id_, _, topic in load_definitions()}
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        if (topic := topics[row["id"]]) not in skipped_topics:
            row["label"] = "none of these" if topic == OUT_OF_CLASS_TOPIC else topic
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["write", "answer"])
    parser.add_argument("table")
    parser.add_argument("--skip", nargs="+", default=[], metavar="TOPIC", help="leave these blank")
    args = parser.parse_args()
    if args.action == "write":
        write_texts(args.table)
    else:
        label_table(args.table, args.skip)
