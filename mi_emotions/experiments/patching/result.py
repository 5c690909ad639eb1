"""The depths at which good and bad news are computed and arrive."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TypeVar

import pandas as pd

from mi_emotions.data import builtin
from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.depth import Depths
from mi_emotions.methods.onset import Onsets

SIGNED, NEGATED, MAGNITUDE = "last token, signed", "last token, score negated", "last token, magnitude"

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
    rho: float | None
    p: float | None


class PeakSummary(Peaks):
    magnitude_against_gap: dict[str, RankTest]
    domains: dict[str, Peaks]


class PatchingNumbers(Numbers):
    onsets: Onsets | None = None
    tracks_p: float | None = None
    depths: Depths
    depths_by_set: dict[str, Depths]
    depths_opposite: Depths
    depths_by_domain: dict[str, Depths]
    readings: dict[str, PeakSummary]
    triples: int
    left_out: int

    def with_domains(self, names: Mapping[str, str]) -> "PatchingNumbers":
        """The same numbers, with these domains under other names."""

        def renamed(by_domain: dict[str, T]) -> dict[str, T]:
            return {names.get(domain, domain): found for domain, found in by_domain.items()}

        readings = {
            name: reading.model_copy(update={"domains": renamed(reading.domains)})
            for name, reading in self.readings.items()
        }
        return self.model_copy(update={"depths_by_domain": renamed(self.depths_by_domain), "readings": readings})


def stand_ins(domains: Iterable[str]) -> dict[str, str]:
    """What `result.json` calls each of the user's own domains. Labels are in lower case, so none has such a name."""
    own = set(domains) - {"", *(triple.domain for triple in builtin.triples())}
    return {domain: f"Domain {number}" for number, domain in enumerate(sorted(own), 1)}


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

    @cached_property
    def numbers(self) -> PatchingNumbers:
        """With the user's domains under their own names again."""
        own_names = {stand_in: domain for domain, stand_in in stand_ins(self.triples["domain"]).items()}
        return self.numbers_in(self.record).with_domains(own_names)
