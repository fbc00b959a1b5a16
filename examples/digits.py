"""Write digits.npy and labels.csv, with five labels for each digit, to the current directory.

The images are the UCI optical digits (Alpaydin and Kaynak) that come with scikit-learn.
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

X, y = load_digits(return_X_y=True)
rng = np.random.default_rng(0)
indices = [rng.choice(np.flatnonzero(y == digit), 5, replace=False) for digit in range(10)]
text = "id,label\n" + "".join(f"{row},{y[row]}\n" for row in np.sort(np.concatenate(indices)))

labels_path = Path("labels.csv")
if labels_path.exists() and labels_path.read_bytes() != text.encode():
    raise SystemExit("a different labels.csv exists; move it, or run this in a new directory")
labels_path.write_bytes(text.encode())
np.save("digits.npy", X.astype(np.float32))
print(f"wrote digits.npy ({len(X):,} rows of {X.shape[1]} features) and labels.csv (50 labels)")
