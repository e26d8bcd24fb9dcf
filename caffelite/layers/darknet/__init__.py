"""Layers that only nets from Darknet and RoboDNN need."""
