"""A PyTorch module as a side, and the routes from it. `method.py` is the way in."""
