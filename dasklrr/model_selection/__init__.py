"""Selection of the graph among candidates on a sample, and cross-validation of the ensemble."""
