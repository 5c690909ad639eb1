"""The depths at which good and bad news are computed and arrive.

The paper, "Negative Before Positive", takes a triple's peak to be the layer of its largest patching effect. A *reading*
is one way to understand "largest": with its sign, with the score negated or by magnitude, and at the last token or at
other positions.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TypeVar

import pandas as pd

from mi_emotions.data import builtin
from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.depth import Depths
from mi_emotions.methods.onset import Onsets

SIGNED = "last token, signed"
NEGATED = "last token, score negated"
MAGNITUDE = "last token, magnitude"

T = TypeVar("T")


class Peaks(Numbers):
    """The paper's one-sided tests that good news peaks later than bad."""

    triples: int
    good_median: float | None
    bad_median: float | None
    mann_whitney_u: float | None
    mann_whitney_p: float | None
    wilcoxon_p: float | None


class RankTest(Numbers):
    """Spearman's ρ and its p-value."""

    rho: float | None
    p: float | None


class PeakSummary(Peaks):
    """The paper's tests under one reading, on all triples and within each domain."""

    magnitude_against_gap: dict[str, RankTest]
    """The correlation of a triple's largest effect with its gap, for good news and for bad."""
    domains: dict[str, Peaks]


class PatchingNumbers(Numbers):
    """What patching measured."""

    onsets: Onsets | None = None
    """The depths at which the news is computed on the content tokens, in which a triple's texts differ."""
    tracks_p: float | None = None
    """The flip test's p-value that the model tracks valence: the larger of the swap test's and the anchors' own."""
    depths: Depths
    """The depths at which the news reaches the last token, on the first anchor set."""
    depths_by_set: dict[str, Depths]
    depths_opposite: Depths
    """The same as `depths`, on only the triples whose two gaps have opposite signs."""
    depths_by_domain: dict[str, Depths]
    readings: dict[str, PeakSummary]
    triples: int
    """How many triples count, since they repeat no earlier one."""
    left_out: int
    """How many of those have too small a gap to count in last-token depths."""

    def with_domains(self, names: Mapping[str, str]) -> "PatchingNumbers":
        """Return the same numbers, with these domains under other names."""

        def renamed(by_domain: dict[str, T]) -> dict[str, T]:
            return {names.get(domain, domain): value for domain, value in by_domain.items()}

        readings = {
            name: reading.model_copy(update={"domains": renamed(reading.domains)})
            for name, reading in self.readings.items()
        }
        return self.model_copy(update={"depths_by_domain": renamed(self.depths_by_domain), "readings": readings})


def stand_ins(domains: Iterable[str]) -> dict[str, str]:
    """Return what `result.json` calls each of the user's own domains, such as "Domain 1".

    Labels are in lower case, so none has such a name.
    """
    bundled_domains = {triple.domain for triple in builtin.triples()}
    users_domains = set(domains) - bundled_domains - {""}
    return {domain: f"Domain {number}" for number, domain in enumerate(sorted(users_domains), 1)}


class LayerDissociation(Result[PatchingNumbers]):
    """What `layer_dissociation` returns."""

    effects: pd.DataFrame
    """The effects of last-token patching, unnormalised, on the first anchor set."""
    peaks: pd.DataFrame
    """Each triple's `top_layer` and `max_patch_effect` under each reading."""
    depths: pd.DataFrame
    """Each triple's gaps, and the layers at which last-token patching recovers half of them."""
    recovery: pd.DataFrame
    """The mean share of the gap that last-token patching recovers at each layer."""
    grid: pd.DataFrame
    """The effect of patching each position at each layer, for the triples that got the grid."""
    triples: pd.DataFrame
    content: pd.DataFrame | None = None
    """How strongly the content tokens carry each pole at each layer."""

    @cached_property
    def numbers(self) -> PatchingNumbers:
        """What was measured, with the user's domains under their own names again."""
        own_names = {stand_in: domain for domain, stand_in in stand_ins(self.triples["domain"]).items()}
        return self.numbers_in(self.record).with_domains(own_names)
