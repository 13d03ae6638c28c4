"""Loads, indexes and slices models."""
