"""Compares a converted module with TensorFlow, on inputs for which a wrong result would show."""
