"""Backends and their worker processes. Nothing else names a backend's API."""
