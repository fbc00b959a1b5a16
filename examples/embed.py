"""Add a column of sentence embeddings to a table of texts.

    python examples/embed.py texts.csv texts.parquet

texts.csv has the columns id and text. The model, all-MiniLM-L6-v2 (Apache 2.0, 90 MB), is
downloaded from Hugging Face on first use. It needs the extra `texts`: pip install ".[texts]".
"""

import argparse
import csv

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH_SIZE = 32
MAX_TOKENS = 256


def embed_texts(texts, max_tokens=MAX_TOKENS):
    """Return mean-pooled, L2-normalised embeddings of `texts`, each truncated to `max_tokens`."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    vectors, truncation = [], Truncation(max_tokens)
    for start in range(0, len(texts), BATCH_SIZE):
        batch = texts[start : start + BATCH_SIZE]
        encoded = tokenizer.encode_batch(batch, padding=Padding(), truncation=truncation)
        ids = np.array([text.ids for text in encoded], np.int64)
        mask = np.array([text.attention_mask for text in encoded], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        summed = (model.run(None, inputs)[0] * mask[..., None]).sum(axis=1, dtype=np.float32)
        vectors.append(summed / np.linalg.norm(summed, axis=1, keepdims=True))
    return np.concatenate(vectors)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", help="CSV with the columns id and text")
    parser.add_argument("out", help="the Parquet file to write")
    args = parser.parse_args()
    with open(args.texts, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))

    columns = {name: [row[name] for row in rows] for name in ("id", "text")}
    vectors = embed_texts(columns["text"])
    columns["embedding"] = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    pq.write_table(pa.table(columns), args.out)
    print(f"wrote {args.out}: {len(vectors):,} rows of {vectors.shape[1]} features")


if __name__ == "__main__":
    main()
