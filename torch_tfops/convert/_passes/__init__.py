"""Rewrites of TensorFlow's graph, before it is turned into torch's."""
