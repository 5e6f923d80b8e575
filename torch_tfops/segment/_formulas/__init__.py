"""Reductions of a formula of each edge, and the statistics and graph ops that stand on them."""
