"""Runs backends and tasks in other processes."""
