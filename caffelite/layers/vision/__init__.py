"""Layers with a sliding window."""
