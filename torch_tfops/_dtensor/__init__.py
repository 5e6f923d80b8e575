"""Runs primitives on DTensors, by the rules that it is handed. Nothing here is public."""
