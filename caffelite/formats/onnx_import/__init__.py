"""ONNX models as Caffe nets: read, fold what is constant, fuse patterns, translate node by node, and check."""
