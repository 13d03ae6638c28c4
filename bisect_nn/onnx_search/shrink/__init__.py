"""Shrinks a repro in small passes."""
