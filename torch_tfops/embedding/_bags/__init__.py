"""Torch's embedding bags, which are given by offsets."""
