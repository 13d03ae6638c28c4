"""Interpreters, and the releases of a runtime that are installed for them."""
