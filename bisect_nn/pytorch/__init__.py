"""Starts from a PyTorch module. `method.py` is the way in."""
