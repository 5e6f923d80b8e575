"""TensorFlow's lookups, whose bags are the rows of a sparse tensor."""
