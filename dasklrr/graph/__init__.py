"""Sparse symmetric affinity graphs: construction, sharding and feature smoothing."""
