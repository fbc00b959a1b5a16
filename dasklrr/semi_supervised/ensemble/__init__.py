"""An ensemble of label propagation and feature-based models, weighted on out-of-fold scores."""
