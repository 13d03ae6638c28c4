"""Reads, makes, stores and compares arrays."""
