"""Caffe's messages and the files that hold them."""
