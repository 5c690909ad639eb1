"""The depths at which good and bad news are computed and arrive."""

import pandas as pd

from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.depth import Depths
from mi_emotions.methods.onset import Onsets

SIGNED, NEGATED, MAGNITUDE = "last token, signed", "last token, score negated", "last token, magnitude"


class Peaks(Numbers):
    """The paper's one-sided tests that good news peaks later than bad."""

    triples: int
    good_median: float | None
    bad_median: float | None
    mann_whitney_u: float | None
    mann_whitney_p: float | None
    wilcoxon_p: float | None


class RankTest(Numbers):
    rho: float | None
    p: float | None


class Reading(Peaks):
    magnitude_against_gap: dict[str, RankTest]
    domains: dict[str, Peaks]


class PatchingNumbers(Numbers):
    onsets: Onsets | None = None
    tracks_p: float | None = None
    depths: Depths
    depths_by_set: dict[str, Depths]
    depths_opposite: Depths
    depths_by_domain: dict[str, Depths]
    readings: dict[str, Reading]
    triples: int
    left_out: int


class LayerDissociation(Result[PatchingNumbers]):
    """What `layer_dissociation` returns."""

    effects: pd.DataFrame
    """Last-token patching, unnormalised, on the first anchor set."""
    peaks: pd.DataFrame
    """`top_layer` and `max_patch_effect` under each reading."""
    depths: pd.DataFrame
    recovery: pd.DataFrame
    grid: pd.DataFrame
    triples: pd.DataFrame
    content: pd.DataFrame | None = None
    """How strongly the content tokens carry each pole at each layer."""
