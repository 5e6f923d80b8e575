"""Segments along any one dimension, by an index that may differ in the others too."""
