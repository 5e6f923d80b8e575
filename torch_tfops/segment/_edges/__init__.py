"""The sorted, sparse and grouped ops, which carry the rows of a table along edges."""
