"""Layers that estimate optical flow, from FlowNet and its successors."""
