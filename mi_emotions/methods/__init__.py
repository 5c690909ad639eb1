"""Readouts, the anchor score, geometry, scorers and statistics."""

import lazy_loader

__getattr__ = lazy_loader.attach(__name__, ["statistics"])[0]  # for `me.statistics`
