"""Caffe as a pure-Python package."""
