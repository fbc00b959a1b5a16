"""Bayesian model comparison by the marginal likelihood of held-out labels.

The true class follows softmax(sharpness * scores) for unit-scale scores, and is observed under
symmetric label noise of rate `noise`. Both parameters are marginalised over a grid.
"""

from dataclasses import dataclass

import numpy as np

from dasklrr.semi_supervised.scores import compute_score_scale, compute_softmax
from dasklrr.types import Array

# In units of the square root of the number of classes.
SHARPNESS_GRID = np.geomspace(0.1, 25, 17)
NOISE_GRID = np.array([0.002, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4])
# The logarithm of a weak prior: a sharpness near 2, and little label noise.
LOG_PRIOR = -0.5 * np.log(SHARPNESS_GRID / 2) ** 2 - 10 * NOISE_GRID[:, None]


def _apply_label_noise(probability: Array, noise: float | Array, n_classes: int) -> Array:
    """Return the probability of observing a label, from the `probability` that it is true."""
    return (1 - noise) * probability + noise * (1 - probability) / max(n_classes - 1, 1)


@dataclass(frozen=True)
class Likelihood:
    """The fit of class scores to held-out labels.

    `log_marginal_likelihood` is up to a constant. `inverse_temperature` converts scores to logits,
    and `noise` is the posterior mean of the label-noise rate.
    """

    log_marginal_likelihood: float
    inverse_temperature: float
    noise: float

    @classmethod
    def fit(cls, scores: Array, codes: Array) -> Likelihood:
        """Fit to `scores` of shape (n_labels, n_classes) and the observed class `codes`."""
        n_classes = scores.shape[1]
        factors = SHARPNESS_GRID * np.sqrt(n_classes) / compute_score_scale(scores)
        scores = (scores - scores.max(axis=1, keepdims=True)).astype(np.float32)
        label_scores = scores[np.arange(len(codes)), codes]
        totals = [np.exp(np.maximum(np.float32(f) * scores, -60)).sum(axis=1) for f in factors]
        probabilities = np.exp(factors[:, None] * label_scores) / totals
        observed = _apply_label_noise(probabilities, NOISE_GRID[:, None, None], n_classes)
        joint = LOG_PRIOR + np.log(observed).sum(axis=2)
        posterior = np.exp(joint - joint.max())
        evidence, posterior = joint.max() + np.log(posterior.sum()), posterior / posterior.sum()
        factor = np.exp(posterior.sum(axis=0) @ np.log(factors))
        return cls(float(evidence), float(factor), float(posterior.sum(axis=1) @ NOISE_GRID))

    def compute_label_error_probability(self, scores: Array, codes: Array) -> Array:
        """Return the posterior probability that each of `codes` is wrong, given its `scores`."""
        true = compute_softmax(self.inverse_temperature * scores)[np.arange(len(codes)), codes]
        wrong = self.noise * (1 - true) / max(scores.shape[1] - 1, 1)
        return wrong / _apply_label_noise(true, self.noise, scores.shape[1])


def compute_log_posterior(held_out: list[Array], codes: Array, prior: Array) -> Array:
    """Return each model's log posterior, from its `prior` and its `held_out` scores of `codes`."""
    evidence = [Likelihood.fit(scores, codes).log_marginal_likelihood for scores in held_out]
    log_joint = np.log(prior) + evidence
    return log_joint - np.logaddexp.reduce(log_joint)
