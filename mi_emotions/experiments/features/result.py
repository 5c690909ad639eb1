"""Each emotion's features, and how they fare against the controls."""

import pandas as pd

from mi_emotions.framework.results import Numbers, Result
from mi_emotions.sae.quality import Quality
from mi_emotions.sae.selectivity import BeyondWords, Count, Exclusivity

BROWSED = 3
"""A report shows this many features for each emotion, and this many passages for each feature."""


class FeaturesNumbers(Numbers):
    """The figures of the features experiment."""

    layer: int
    width: int
    """The number of the SAE's latents."""
    counts: dict[str, Count]
    """The number of features that each rule gives to an emotion, beside the number with shuffled labels."""
    picked: int
    """The number of picks by AUROC, over all the emotions."""
    beyond_words: BeyondWords | None = None
    exclusivity: Exclusivity | None = None
    in_sample: bool
    quality: Quality | None = None
    """The SAE's quality on these stories. It is measured only for an SAE that was not trained here."""


class Features(Result[FeaturesNumbers]):
    """What `features` returns."""

    best: pd.DataFrame
    """Each emotion's features by AUROC, with the test topics' verdict on each."""
    emotions: pd.DataFrame
    """Each emotion's L0, counts of features, reconstruction error, and place in two projections."""
    pairs: pd.DataFrame
    """The cosines of each pair of emotions, and the counts of their shared and unique features."""
    signatures: pd.DataFrame
    """The circumplex study's signature features, with their peak for every emotion."""
    latents: pd.DataFrame
    """A row for each emotion and each feature that fires in it."""
    passages: pd.DataFrame
    """The tokens around the highest peaks of each emotion's best features."""
