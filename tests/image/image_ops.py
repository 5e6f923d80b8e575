# These are Python functions over other ops, so the tests beside this file cover them.
OPS = []

NOT_OPS = ["depth_to_space", "image", "local_response_normalization", "space_to_depth"]
