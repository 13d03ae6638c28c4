"""Probes, the scan, bisection and shrinking."""
