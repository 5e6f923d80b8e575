"""Checking ids, and grouping them."""
