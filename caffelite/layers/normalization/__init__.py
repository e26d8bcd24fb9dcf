"""Layers that divide by a statistic of their input."""
