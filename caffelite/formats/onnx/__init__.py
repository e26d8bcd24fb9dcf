"""ONNX as one more back end: a traced net is lowered, op by op, to tensors whose ops are ONNX's operators."""
