OPS = []

NOT_OPS = ["export"]
