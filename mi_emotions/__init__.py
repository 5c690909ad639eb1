"""Find, explain and steer emotion in open language models. Names load on first use: torch takes seconds."""

import lazy_loader

import mi_emotions.experiments  # noqa: F401  (importing declares them, so that every study has their sections)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
