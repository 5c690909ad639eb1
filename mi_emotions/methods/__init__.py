"""Readouts, the anchor score, geometry, scorers and statistics."""
