"""Synthetic objects: their sources, their placement, and compositing them into real seabed."""
