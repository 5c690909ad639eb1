"""Each emotion's features, and how they fare against the controls."""

import pandas as pd

from mi_emotions.framework.results import Numbers, Result
from mi_emotions.sae.quality import Quality
from mi_emotions.sae.selectivity import BeyondWords, Count, Exclusivity

BROWSED = 3
"""Features shown for each emotion, and passages for each feature."""


class FeaturesNumbers(Numbers):
    layer: int
    width: int
    counts: dict[str, Count]
    picked: int
    beyond_words: BeyondWords | None = None
    exclusivity: Exclusivity | None = None
    in_sample: bool
    quality: Quality | None = None
    """Of an SAE that was not trained here."""


class Features(Result[FeaturesNumbers]):
    """What `features` returns."""

    best: pd.DataFrame
    """Each emotion's features by AUROC, with the test topics' verdict on each."""
    emotions: pd.DataFrame
    pairs: pd.DataFrame
    signatures: pd.DataFrame
    """The study's signature features, with their peak for every emotion."""
    latents: pd.DataFrame
    passages: pd.DataFrame
