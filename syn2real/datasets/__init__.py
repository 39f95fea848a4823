"""Reading, deduplicating, splitting and storing labeled images."""
