"""Finds message passing in Inductor's graph, so that no row is built for an edge.

A *lookup* gives each edge a row of a table, and a *scatter* reduces the edges' rows by segment.
Each is the other's gradient, and torch and this package have several spellings of both. So one
identity serves forward, backward and every spelling:

    scatter(lookup(table) * weights)            GatherReduce
    (lookup(table) * lookup(other)).sum(last)   GatherDot

`_spellings.py` and `_messages.py` read the graph into named tuples that hold its nodes. When a
replacement is traced, the same tuples hold tensors, and `_computing.py` evaluates them.
"""
