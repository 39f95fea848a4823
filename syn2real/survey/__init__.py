"""Reading of recordings and mosaics as frames at the detector's scale, and georeferencing of contacts."""
