"""Scaling, PCA, kernel feature maps, sparse projection and batch correction."""
