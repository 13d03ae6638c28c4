"""Cause, blame, passes and fingerprint."""
