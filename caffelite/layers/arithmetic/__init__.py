"""Sums and products of blobs and parameters."""
