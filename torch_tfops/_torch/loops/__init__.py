"""`torch.ops.higher_order.tfops_loop`: what each of our loops is in a traced graph."""
