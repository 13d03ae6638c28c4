"""`bisect-nn releases`: which release broke a model, and which fixed it."""
