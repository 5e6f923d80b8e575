"""Reductions over the rows that share a segment id. `torch_tfops` exports the public names."""
