"""Runs a case on both sides."""
