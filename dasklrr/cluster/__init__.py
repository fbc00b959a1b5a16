"""Spectral clustering by the relaxation of the normalised cut."""
