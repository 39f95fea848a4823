"""Metrics of detectors and generators, and their confidence intervals."""
