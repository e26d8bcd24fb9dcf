"""Losses and margins that train embeddings, as for face recognition."""
