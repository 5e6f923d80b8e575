# The functional ops have no Python function, so test_tensor_array_functional.py covers them.
OPS = []

NOT_OPS = ["TensorArray", "foldl", "foldr", "map_fn", "scan", "while_loop"]
