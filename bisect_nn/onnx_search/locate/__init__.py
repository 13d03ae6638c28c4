"""Finds the nodes that are at fault, and tests whether they are a cause."""
