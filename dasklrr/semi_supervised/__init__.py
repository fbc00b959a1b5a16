"""Graph-based label propagation, and the ensemble that refines its scores."""
