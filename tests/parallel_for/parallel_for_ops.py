OPS = []

# These take functions or graphs.
NOT_OPS = ["batch_jacobian", "jacobian", "pfor", "vectorized_map"]
