"""The peers of the accuracy score, from graphlearning and scikit-learn, with cached errors."""

import hashlib
import json
import warnings
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize, scale
from sklearn.semi_supervised import LabelSpreading
from sklearn.svm import SVC

from tests.support.synthetic import compute_error_percent, mask_labels

N_NEIGHBORS = 10
MAX_SVM_CLASSES = 20


def preprocess_features(X):
    """L2-normalise the rows of `X`.

    A count matrix of over 1,000 columns is first reduced to 50 principal components of its log
    counts per 10,000, as is standard for single-cell data.
    """
    if X.shape[1] > 1000 and X.min() >= 0 and (X.round() == X).all():
        X = PCA(50, random_state=0).fit_transform(np.log1p(1e4 * normalize(X, "l1")))
    return normalize(X)


def fit_logistic(X, y, labelled, C=100):
    return LogisticRegression(C=C, max_iter=500).fit(X[labelled], y[labelled])


def predict_nearest_class_mean(X, y, labelled):
    """Assign each centred row to the mean of labelled rows with the largest cosine similarity."""
    X = normalize(X - X.mean(axis=0))
    means = [X[labelled[y[labelled] == label]].mean(axis=0) for label in range(y.max() + 1)]
    return (X @ normalize(means).T).argmax(axis=1)


def build_exact_graph(X):
    """Return graphlearning's Gaussian weight matrix on the exact k-NN graph of `X`."""
    import graphlearning as gl

    distances, indices = NearestNeighbors().fit(X).kneighbors(X, N_NEIGHBORS + 1)
    return gl.weightmatrix.knn(None, N_NEIGHBORS, knn_data=(indices, np.maximum(distances, 1e-12)))


def predict_on_graph(W, y, labelled, **poisson_options):
    """Return the predictions of Laplace and Poisson learning, by name."""
    import graphlearning as gl

    models = {"laplace": gl.ssl.laplace(W), "poisson": gl.ssl.poisson(W, **poisson_options)}
    return {name: model.fit_predict(labelled, y[labelled]) for name, model in models.items()}


def predict_label_spreading(X, y, labelled, kernel):
    model = LabelSpreading(kernel, n_neighbors=N_NEIGHBORS, alpha=0.9, max_iter=200)
    return model.fit(X, mask_labels(y, labelled)).transduction_


def evaluate_embedding_peers(X, y, draws):
    """Yield (peer, error) for each draw and each of up to six peers, on preprocessed rows."""
    X = preprocess_features(X).astype(float)
    W = build_exact_graph(X)
    for labelled in draws:
        predictions = predict_on_graph(W, y, labelled)
        predictions["spreading"] = predict_label_spreading(X, y, labelled, lambda *_: W.copy())
        predictions["logistic"] = fit_logistic(X, y, labelled).predict(X)
        predictions["class_means"] = predict_nearest_class_mean(X, y, labelled)
        if y.max() < MAX_SVM_CLASSES:
            predictions["svm"] = SVC(C=10).fit(X[labelled], y[labelled]).predict(X)
        for peer, predicted in predictions.items():
            yield peer, compute_error_percent(predicted, y, labelled)


def evaluate_raw_peers(X, y, draws):
    """Yield (peer, error) for each draw and four methods, each on raw and L2-normalised rows."""
    raw, unit = X.astype(float), normalize(X.astype(float))
    for scaling, points, features, C in (("raw", raw, scale(raw), 1), ("unit", unit, unit, 100)):
        W = build_exact_graph(points)
        for labelled in draws:
            predictions = predict_on_graph(W, y, labelled, solver="gradient_descent")
            predictions["spreading"] = predict_label_spreading(points, y, labelled, "knn")
            predictions["logistic"] = fit_logistic(features, y, labelled, C).predict(features)
            for method, predicted in predictions.items():
                yield f"{method}_{scaling}", compute_error_percent(predicted, y, labelled)


def get_peer_errors(evaluate_peers, X, y, draws, cache_path):
    """Return each peer's mean error in percent, from the JSON file `cache_path` if it is there.

    The cache key covers the data, the draws, the libraries' versions and this module's source.
    """
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for array in (X, y, *draws):
        digest.update(np.ascontiguousarray(array))
    versions = map(version, ("graphlearning", "scikit-learn"))
    key = " ".join([evaluate_peers.__name__, *versions, digest.hexdigest()])
    cache = json.loads(cache_path.read_text()) if cache_path.exists() else {}
    if key not in cache:
        errors = defaultdict(list)
        with warnings.catch_warnings(action="ignore"):
            for peer, error in evaluate_peers(X, y, draws):
                errors[peer].append(error)
        cache[key] = {peer: float(np.mean(values)) for peer, values in errors.items()}
        cache_path.write_text(json.dumps(cache, indent=1))
    return cache[key]
