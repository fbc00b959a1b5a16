"""Both papers' assumption on the error term: `split` removes gross corruption from faces."""

import numpy as np
from matplotlib.figure import Figure

from dasklrr import LowRankRepresentation

from .experiment import Experiment

MODELS = {
    "lrr": {"error": "entries", "lam": 0.07, "tol": 0.01},
    "cil2": {"representation": "cil2"},
    "lsr": {"representation": "lsr"},
}
N_PLOTTED = 8


def denoise_faces(experiment: Experiment) -> None:
    """Turn a tenth of the pixels of every ORL face black or white, and fit those faces alone."""
    original, rng = experiment.load_dataset("orl").X, np.random.default_rng(0)
    noise = original.max() * rng.integers(0, 2, original.shape).astype(original.dtype)
    X = np.where(rng.random(original.shape) < 0.1, noise, original)
    parts = {
        name: LowRankRepresentation(**model_settings).fit(X).split(X)
        for name, model_settings in MODELS.items()
    }
    versions = {"corrupted": X} | {name: clean for name, (clean, _) in parts.items()}
    rows = (
        {"faces": k, "rms": float(np.sqrt(((v - original) ** 2).mean()))}
        for k, v in versions.items()
    )
    experiment.write_table("faces", "Distance from the original faces, in grey levels", rows)

    clean, error = parts["cil2"]
    strips = {"original": original, "corrupted": X, "clean part": clean, "error": np.abs(error)}
    side, figure = int(X.shape[1] ** 0.5), Figure(figsize=(6.4, 3.3), layout="constrained")
    for axes, (title, images) in zip(figure.subplots(len(strips)), strips.items(), strict=True):
        plotted = images[:: len(X) // N_PLOTTED, : side**2][:N_PLOTTED]
        strip = plotted.reshape(-1, side).T  # the files hold each image column by column
        axes.imshow(strip, cmap="gray", vmin=0, vmax=original.max(), interpolation="nearest")
        axes.set(ylabel=title, xticks=[], yticks=[])
    figure.savefig(experiment.output_directory / "faces.png")
