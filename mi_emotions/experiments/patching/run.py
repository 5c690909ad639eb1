"""At what depth does the model track valence, and does bad news come before good?

Activations from a triple's good or bad run are patched into its neutral run. An effect is how far that moves the anchor
score, and a gap is how far the good or bad text itself moves it. "The paper" is "Negative Before Positive".
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
import pandas as pd
from einops import rearrange
from jaxtyping import Bool, Float, Int
from scipy import stats
from torch import Tensor

from mi_emotions.experiments.flip import FLIP
from mi_emotions.experiments.keywords import PatchingKeywords
from mi_emotions.experiments.patching import PATCHING, PatchingSettings
from mi_emotions.experiments.patching.result import (
    MAGNITUDE,
    NEGATED,
    SIGNED,
    LayerDissociation,
    PatchingNumbers,
    Peaks,
    PeakSummary,
    RankTest,
    stand_ins,
)
from mi_emotions.experiments.patching.verdicts import verdicts
from mi_emotions.framework.job import Job, start_job
from mi_emotions.framework.settings import with_keywords
from mi_emotions.framework.study import Study
from mi_emotions.materials.contrast import CONDITIONS, Contrast
from mi_emotions.methods import depth, statistics
from mi_emotions.methods.depth import Depths, Effects, Gaps
from mi_emotions.methods.onset import MEASURES, Onsets, differing_spans, find_onsets
from mi_emotions.methods.readouts import capture
from mi_emotions.models.chat import Prompt, shared_prefix
from mi_emotions.models.loading import AnyModel
from mi_emotions.store import Store


@with_keywords(PatchingSettings)
def layer_dissociation(
    model: AnyModel,
    study: Study | None = None,
    *,
    store: Store | str | Path | None = None,
    **settings: Unpack[PatchingKeywords],
) -> LayerDissociation:
    """Find the depth at which good and bad news are computed, and at which they reach the last token.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        **settings: Any setting below, or any top-level one, such as `triples`, `anchors` or `system_prompt`.

    Example:
        >>> me.layer_dissociation(model, positions=0).verdicts["content_earlier"]
    """
    with start_job(PATCHING, model, study, store, settings) as job:
        return run(job)


@dataclass(frozen=True, eq=False)
class _LastTokenSweep:
    """What patching the last token did at every layer, for every triple and anchor set."""

    effects_by_set: Float[np.ndarray, "triple condition layer set"]
    gaps_by_set: Float[np.ndarray, "triple condition set"]
    is_counted: Bool[np.ndarray, " triple"]
    """Whether each triple counts, which it does unless it repeats an earlier one."""
    min_gap: float

    @property
    def effects(self) -> Effects:
        """The effects on the first anchor set."""
        return self.effects_by_set[..., 0]

    @property
    def gaps(self) -> Gaps:
        """The gaps on the first anchor set."""
        return self.gaps_by_set[..., 0]

    @property
    def has_large_gaps(self) -> Bool[np.ndarray, " triple"]:
        """Whether both of a triple's gaps on the first anchor set are large enough for it to have depths."""
        return depth.large_enough(self.gaps, self.min_gap)

    def depths(self, among: Bool[np.ndarray, " triple"] | None = None, anchor_set: int = 0) -> Depths:
        """Return the depths of half recovery, over the triples that count and that are in the mask `among`, if any."""
        rows = self.is_counted if among is None else among & self.is_counted
        effects = self.effects_by_set[rows, ..., anchor_set]
        gaps = self.gaps_by_set[rows, :, anchor_set]
        return depth.compare_depths(effects, gaps, self.min_gap)


class _Grid(NamedTuple):
    """What patching other positions did for one triple, on the first anchor set."""

    triple: int
    each_position: Float[np.ndarray, "condition layer position"]
    """The effect of each position in turn. It is NaN for one that has no counterpart in the good or bad prompt."""
    all_at_once: Float[np.ndarray, "condition layer"]


class _Reading(NamedTuple):
    """One way to understand the paper's "largest effect": the curves whose maximum over layers is a triple's peak."""

    triples: Int[np.ndarray, " triple"]
    """The index of each triple that has such curves."""
    curves: Effects


def run(job: Job[PatchingSettings]) -> LayerDissociation:
    """Patch the last token of every triple and each position of a few, and find the onsets on the content tokens."""
    tracks_p = _tracks_valence_p(job)
    contrast = Contrast(job.model, job.study, job.store)
    effects_by_set, gaps_by_set = contrast.last_token()
    sweep = _LastTokenSweep(effects_by_set, gaps_by_set, contrast.counted, job.settings.min_gap)
    triples = contrast.triple_table()
    domains = sorted(set(triples["domain"]) - {""})
    grids = _patch_each_position(contrast, triples, job.settings)
    readings = _readings(sweep.effects, grids)
    peaks = _peak_table(readings, sweep.gaps, triples)
    onsets, content_curves = _find_content_onsets(job, contrast)

    numbers = _numbers(contrast, sweep, triples, domains, peaks, list(readings), onsets, tracks_p)
    notes = contrast.notes() + _depth_notes(numbers, sweep.min_gap)
    shareable_numbers = numbers.with_domains(stand_ins(domains))
    return LayerDissociation(
        job.record(shareable_numbers, verdicts(onsets, numbers.depths_by_set, tracks_p), notes),
        effects=_effect_table(sweep.effects),
        peaks=peaks,
        depths=_half_recovery_table(contrast, sweep),
        recovery=_recovery_table(sweep),
        grid=_grid_table(contrast, grids),
        triples=triples,
        content=_content_table(content_curves, job.model.n_layers),
    )


def _tracks_valence_p(job: Job[PatchingSettings]) -> float:
    """Return the larger of the flip test's two p-values on the first anchor set. One that is missing counts as 0."""
    flip_numbers = job.needed(FLIP).numbers
    first_set = next(iter(flip_numbers.sets.values()))
    p_values = [p for p in (first_set.p, flip_numbers.anchors_p) if p is not None]
    return max(p_values, default=0)


def _patch_each_position(contrast: Contrast, triples: pd.DataFrame, settings: PatchingSettings) -> list[_Grid]:
    """Return the layer × position grid of as many triples as the settings ask for, taking the domains in turn."""
    chosen = [index for index in _across_domains(triples) if contrast.counted[index]]
    if settings.positions != "all":
        chosen = chosen[: settings.positions]
    return [
        _Grid(triple, each_position, all_at_once)
        for triple, (each_position, all_at_once) in zip(chosen, contrast.grids(chosen), strict=True)
    ]


def _across_domains(triples: pd.DataFrame) -> list[int]:
    """Return the index of the first triple of each domain, then of the second of each, and so on."""
    rank_in_domain = triples.groupby("domain").cumcount().to_numpy()
    return np.argsort(rank_in_domain, kind="stable").tolist()


def _find_content_onsets(
    job: Job[PatchingSettings], contrast: Contrast
) -> tuple[Onsets, Float[np.ndarray, "measure condition layer 3"]]:
    """Return the onsets on the content tokens, in which a triple's texts differ, and the curves behind them."""
    spans: list[Prompt] = []
    for index in np.flatnonzero(contrast.counted):
        spans.extend(differing_spans(contrast.prompts[index]))
    readouts = capture(job.model, spans, job.store, "Reading the content tokens")

    def span_means(layer: int) -> Float[Tensor, "triple 3 d_model"]:
        return rearrange(readouts.mean(layer), "(triple text) d -> triple text d", text=3)

    return find_onsets(span_means, job.model.n_layers, job.study.seed)


def _readings(effects: Effects, grids: list[_Grid]) -> dict[str, _Reading]:
    """Return the three readings of last-token patching, and three more for the triples that have a grid."""
    every_triple = np.arange(len(effects))
    readings = {
        SIGNED: _Reading(every_triple, effects),
        NEGATED: _Reading(every_triple, -effects),
        MAGNITUDE: _Reading(every_triple, np.abs(effects)),
    }
    if grids:
        grid_triples = np.array([grid.triple for grid in grids])
        best_signed = np.stack([np.nanmax(grid.each_position, -1) for grid in grids])
        best_magnitude = np.stack([np.nanmax(np.abs(grid.each_position), -1) for grid in grids])
        all_at_once = np.stack([grid.all_at_once for grid in grids])
        readings["best position, signed"] = _Reading(grid_triples, best_signed)
        readings["best position, magnitude"] = _Reading(grid_triples, best_magnitude)
        readings["all positions at once, signed"] = _Reading(grid_triples, all_at_once)
    return readings


def _peak_table(readings: dict[str, _Reading], gaps: Gaps, triples: pd.DataFrame) -> pd.DataFrame:
    """Return the layer and size of the peak for each reading, triple and condition.

    A triple with a gap of exactly 0 has no peak.
    """
    n_conditions = len(CONDITIONS)
    tables = []
    for name, reading in readings.items():
        reading_gaps = gaps[reading.triples]
        if name == NEGATED:
            reading_gaps = -reading_gaps
        table = pd.DataFrame(
            {
                "reading": name,
                "triple": np.repeat(reading.triples, n_conditions),
                "domain": np.repeat(triples["domain"].to_numpy()[reading.triples], n_conditions),
                "condition": np.tile(CONDITIONS, len(reading.triples)),
                "top_layer": reading.curves.argmax(-1).ravel(),
                "max_patch_effect": reading.curves.max(-1).ravel(),
                "gap": reading_gaps.ravel(),
            }
        )
        has_peak = (reading_gaps != 0).all(-1)
        tables.append(table.loc[np.repeat(has_peak, n_conditions)])
    return pd.concat(tables, ignore_index=True)


def _numbers(
    contrast: Contrast,
    sweep: _LastTokenSweep,
    triples: pd.DataFrame,
    domains: list[str],
    peaks: pd.DataFrame,
    reading_names: list[str],
    onsets: Onsets,
    tracks_p: float,
) -> PatchingNumbers:
    """Compare good news with bad by last-token depths and by peaks, and gather that with all else that was measured."""
    depths_by_set = {name: sweep.depths(anchor_set=index) for index, name in enumerate(contrast.anchors.names)}
    depths = next(iter(depths_by_set.values()))
    n_counted = int(contrast.counted.sum())
    counted_peaks = peaks.loc[contrast.counted[peaks["triple"]]]
    has_opposite_gaps = sweep.gaps.prod(-1) < 0
    return PatchingNumbers(
        onsets=onsets,
        tracks_p=tracks_p,
        depths=depths,
        depths_by_set=depths_by_set,
        depths_opposite=sweep.depths(among=has_opposite_gaps),
        depths_by_domain={name: sweep.depths(among=(triples["domain"] == name).to_numpy()) for name in domains},
        readings={name: _summarise_peaks(counted_peaks, name, domains) for name in reading_names},
        triples=n_counted,
        left_out=n_counted - depths.triples,
    )


def _summarise_peaks(all_peaks: pd.DataFrame, reading: str, domains: list[str]) -> PeakSummary:
    """Return the figures of the paper's Tables 2, 3 and 7 under one reading."""
    peaks = all_peaks.loc[all_peaks["reading"] == reading]
    magnitude_against_gap = {}
    for condition in CONDITIONS:
        rows = peaks.loc[peaks["condition"] == condition]
        rho, p = statistics.test(stats.spearmanr, rows["max_patch_effect"].to_numpy(), rows["gap"].to_numpy())
        magnitude_against_gap[condition] = RankTest(rho=rho, p=p)
    by_domain = {name: _test_top_layers(peaks.loc[peaks["domain"] == name]) for name in domains}
    overall = _test_top_layers(peaks)
    return PeakSummary(**dict(overall), magnitude_against_gap=magnitude_against_gap, domains=by_domain)


def _test_top_layers(peaks: pd.DataFrame) -> Peaks:
    """Test whether good news peaks at a later layer than bad news, both unpaired and paired by triple."""
    good = peaks.loc[peaks["condition"] == "good", "top_layer"].to_numpy()
    bad = peaks.loc[peaks["condition"] == "bad", "top_layer"].to_numpy()
    mann_whitney_u, mann_whitney_p = statistics.test(stats.mannwhitneyu, good, bad, alternative="greater")
    _, wilcoxon_p = statistics.test(stats.wilcoxon, good, bad, alternative="greater")
    return Peaks(
        triples=len(good),
        good_median=float(np.median(good)) if len(good) else None,
        bad_median=float(np.median(bad)) if len(bad) else None,
        mann_whitney_u=mann_whitney_u,
        mann_whitney_p=mann_whitney_p,
        wilcoxon_p=wilcoxon_p,
    )


def _depth_notes(numbers: PatchingNumbers, min_gap: float) -> list[str]:
    """Return a note on any triples whose gaps are too small, and one on any whose gaps have the same sign."""
    notes = []
    if numbers.left_out:
        notes.append(
            f"{numbers.left_out} of {numbers.triples} triples have a gap under {min_gap:g} nats and are "
            "left out of last-token depths."
        )
    n_same_sign = numbers.depths.triples - numbers.depths_opposite.triples
    if n_same_sign:
        notes.append(
            f"In {n_same_sign} of the {numbers.depths.triples} triples that count, good and bad news move the score "
            "the same way. The report also gives the depths without them."
        )
    return notes


def _effect_table(effects: Effects) -> pd.DataFrame:
    """Return the effects with a row for each triple, condition and layer."""
    n_triples, _, n_layers = effects.shape
    index = pd.MultiIndex.from_product(
        [np.arange(n_triples), CONDITIONS, range(n_layers)], names=["triple", "condition", "layer"]
    )
    return pd.DataFrame({"effect": effects.ravel()}, index).reset_index()


def _half_recovery_table(contrast: Contrast, sweep: _LastTokenSweep) -> pd.DataFrame:
    """Return each gap, and the layer at which half of it is recovered. That is NaN for a triple with a small gap."""
    is_kept = sweep.has_large_gaps
    layers = np.full_like(sweep.gaps, np.nan)
    layers[is_kept] = depth.half_recovery(sweep.effects[is_kept], sweep.gaps[is_kept])
    return contrast.table(gap=sweep.gaps, half_recovery_layer=layers)


def _recovery_table(sweep: _LastTokenSweep) -> pd.DataFrame:
    """Return the mean share of the gap that is recovered, with its interval, for each condition and layer."""
    is_kept = sweep.has_large_gaps & sweep.is_counted
    shares = sweep.effects[is_kept] / sweep.gaps[is_kept][..., None]
    n_layers = shares.shape[-1]
    rows = []
    for condition_index, condition in enumerate(CONDITIONS):
        for layer in range(n_layers):
            mean = statistics.mean(shares[:, condition_index, layer])
            rows.append((condition, layer, mean.value, mean.low, mean.high))
    table = pd.DataFrame(rows, columns=["condition", "layer", "recovery", "low", "high"])
    return table.astype({"recovery": float, "low": float, "high": float})


def _grid_table(contrast: Contrast, grids: list[_Grid]) -> pd.DataFrame:
    """Return a row for each cell of the grids, from the start of the user's text.

    `token` is the neutral prompt's, and `patched_from` is its counterpart in the good or bad prompt, if it has one. Up
    to the first token in which they differ, the prompts are aligned at their starts, and from there on at their ends.
    """
    rows = []
    for grid in grids:
        *clean_prompts, neutral = contrast.prompts[grid.triple]
        neutral_tokens = list(contrast.model.chat.pieces(neutral.ids))
        for condition, clean, effects in zip(CONDITIONS, clean_prompts, grid.each_position, strict=True):
            clean_tokens = list(contrast.model.chat.pieces(clean.ids))
            n_shared = shared_prefix(clean.ids, neutral.ids)
            for position in range(neutral.start, len(neutral_tokens)):
                token = neutral_tokens[position]
                if position < n_shared:
                    patched_from = token
                elif np.isnan(effects[0, position]):
                    patched_from = ""
                else:
                    patched_from = clean_tokens[position - len(neutral_tokens)]
                for layer, effect in enumerate(effects[:, position]):
                    rows.append((grid.triple, condition, layer, position, token, patched_from, effect))
    return pd.DataFrame(rows, columns=["triple", "condition", "layer", "position", "token", "patched_from", "effect"])


def _content_table(curves: Float[np.ndarray, "measure condition layer 3"], n_layers: int) -> pd.DataFrame:
    """Return the curves on the content tokens with a row for each measure, condition and layer."""
    index = pd.MultiIndex.from_product([MEASURES, CONDITIONS, range(n_layers)], names=["measure", "condition", "layer"])
    columns = ["value", "low", "high"]
    return pd.DataFrame(curves.reshape(-1, len(columns)), index, columns).reset_index()
