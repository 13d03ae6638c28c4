"""Writes a finding's folder: the model, its data, repro.py and issue.md."""
