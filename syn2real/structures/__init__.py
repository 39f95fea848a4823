"""Boxes, masks, scenes and contacts: the types that every other package exchanges."""
