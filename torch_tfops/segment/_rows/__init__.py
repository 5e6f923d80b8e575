"""The unsorted ops, which take a row of data for each id."""
