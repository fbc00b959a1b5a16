"""Embed a CSV table of texts and labels as a data set for `benchmarks.accuracy`.

    python -m benchmarks.make_datasets texts.csv DIRECTORY/NAME.npz [--max-tokens 256]

The table has the columns `text` and `label`. The output holds X (float16 embeddings by
all-MiniLM-L6-v2), y (class indices) and y_names. Needs the extra `texts`.
"""

import argparse
import csv

import numpy as np

from examples.embed import MAX_TOKENS, embed_texts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", help="CSV with the columns text and label")
    parser.add_argument("output", help="the .npz file to write")
    parser.add_argument("--max-tokens", type=int, default=MAX_TOKENS, help="truncate longer texts")
    args = parser.parse_args()
    with open(args.table, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    if not rows or not {"text", "label"} <= rows[0].keys():
        parser.error(f"{args.table} needs the columns text and label, and at least one row")
    class_names, y = np.unique([row["label"] for row in rows], return_inverse=True)
    X = embed_texts([row["text"] for row in rows], args.max_tokens)
    np.savez_compressed(args.output, X=X.astype(np.float16), y=y, y_names=class_names)
    print(f"wrote {args.output}: {len(X):,} x {X.shape[1]}, {len(class_names)} classes")


if __name__ == "__main__":
    main()
