"""At what depth does the model track valence, and does bad news come before good?"""

from dataclasses import astuple
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
from einops import rearrange
from jaxtyping import Float
from scipy import stats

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
from mi_emotions.methods.onset import MEASURES, differing_spans, find_onsets
from mi_emotions.methods.readouts import capture
from mi_emotions.models.chat import shared_prefix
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


def run(job: Job[PatchingSettings]) -> LayerDissociation:
    model, study, store, settings, flips = job.model, job.study, job.store, job.settings, job.needed(FLIP).numbers
    contrast, tracks_p = (
        Contrast(model, study, store),
        max(next(iter(flips.sets.values())).p or 0, flips.anchors_p or 0),
    )
    by_set, gaps_by_set = contrast.last_token()
    effects, gaps = by_set[..., 0], gaps_by_set[..., 0]
    triples, counted = contrast.triple_table(), contrast.counted
    gridded = [at for at in _across_domains(triples) if counted[at]][
        : None if settings.positions == "all" else settings.positions
    ]
    grids = contrast.grids(gridded)

    everyone = np.arange(len(triples))
    readings = {SIGNED: (everyone, effects), NEGATED: (everyone, -effects), MAGNITUDE: (everyone, np.abs(effects))}
    if grids:
        readings |= {
            "best position, signed": (gridded, np.stack([np.nanmax(each, -1) for each, _ in grids])),
            "best position, magnitude": (gridded, np.stack([np.nanmax(np.abs(each), -1) for each, _ in grids])),
            "all positions at once, signed": (gridded, np.stack([at_once for _, at_once in grids])),
        }
    peaks = pd.concat(
        [
            _peaks(name, rows, curves, -gaps if name == NEGATED else gaps, triples)
            for name, (rows, curves) in readings.items()
        ],
        ignore_index=True,
    )

    def depths_of(rows: np.ndarray, anchors: int = 0) -> Depths:
        rows = rows & counted
        return depth.compare_depths(by_set[rows, ..., anchors], gaps_by_set[rows, :, anchors], settings.min_gap)

    spans = [span for at in np.flatnonzero(counted) for span in differing_spans(contrast.prompts[at])]
    read = capture(model, spans, store, "Reading the content tokens").mean
    onsets, curves = find_onsets(
        lambda layer: rearrange(read(layer), "(triple text) d -> triple text d", text=3), model.n_layers, study.seed
    )

    by_name = {name: depths_of(counted, at) for at, name in enumerate(contrast.anchors.names)}
    overall, domains = next(iter(by_name.values())), sorted(set(triples["domain"]) - {""})
    tested = peaks.loc[counted[peaks["triple"]]]
    numbers = PatchingNumbers(
        onsets=onsets,
        tracks_p=tracks_p,
        depths=overall,
        depths_by_set=by_name,
        depths_opposite=depths_of(gaps.prod(-1) < 0),
        depths_by_domain={name: depths_of((triples["domain"] == name).to_numpy()) for name in domains},
        readings={name: _describe(tested.loc[tested["reading"] == name], domains) for name in readings},
        triples=int(counted.sum()),
        left_out=int(counted.sum()) - overall.triples,
    )
    notes = contrast.notes()
    if numbers.left_out:
        notes.append(
            f"{numbers.left_out} of {numbers.triples} triples have a gap under {settings.min_gap:g} nats and are "
            "left out of last-token depths."
        )

    if alike := overall.triples - numbers.depths_opposite.triples:
        notes.append(
            f"In {alike} of the {overall.triples} triples that count, good and bad news move the score the same way. "
            "The report also gives the depths without them."
        )

    kept = depth.large_enough(gaps, settings.min_gap)
    halfway = np.full_like(gaps, np.nan)
    halfway[kept] = depth.half_recovery(effects[kept], gaps[kept])
    cells = pd.MultiIndex.from_product(
        [everyone, CONDITIONS, range(model.n_layers)], names=["triple", "condition", "layer"]
    )
    return LayerDissociation(
        job.record(numbers.with_domains(stand_ins(domains)), verdicts(onsets, by_name, tracks_p), notes),
        effects=pd.DataFrame({"effect": effects.ravel()}, cells).reset_index(),
        peaks=peaks,
        depths=contrast.table(gap=gaps, half_recovery_layer=halfway),
        recovery=_recovery(effects[kept & counted], gaps[kept & counted]),
        grid=_grid_table(contrast, gridded, [each for each, _ in grids]),
        triples=triples,
        content=pd.DataFrame(
            curves.reshape(-1, 3),
            pd.MultiIndex.from_product(
                [MEASURES, CONDITIONS, range(model.n_layers)], names=["measure", "condition", "layer"]
            ),
            ["value", "low", "high"],
        ).reset_index(),
    )


def _across_domains(triples: pd.DataFrame) -> list[int]:
    """The first triple of each domain, then the second of each, and so on."""
    return np.argsort(triples.groupby("domain").cumcount().to_numpy(), kind="stable").tolist()


def _peaks(reading: str, rows: Any, curves: Effects, gaps: Gaps, triples: pd.DataFrame) -> pd.DataFrame:
    """A triple with a gap of exactly 0 has no peak."""
    table = pd.DataFrame(
        {
            "reading": reading,
            "triple": np.repeat(rows, 2),
            "domain": np.repeat(triples["domain"].to_numpy()[rows], 2),
            "condition": np.tile(CONDITIONS, len(rows)),
            "top_layer": curves.argmax(-1).ravel(),
            "max_patch_effect": curves.max(-1).ravel(),
            "gap": gaps[rows].ravel(),
        }
    )
    return table.loc[np.repeat((gaps[rows] != 0).all(-1), 2)]


def _tests(peaks: pd.DataFrame) -> Peaks:
    good, bad = (peaks.loc[peaks["condition"] == condition, "top_layer"].to_numpy() for condition in CONDITIONS)
    u, p = statistics.test(stats.mannwhitneyu, good, bad, alternative="greater")
    return Peaks(
        triples=len(good),
        good_median=float(np.median(good)) if len(good) else None,
        bad_median=float(np.median(bad)) if len(bad) else None,
        mann_whitney_u=u,
        mann_whitney_p=p,
        wilcoxon_p=statistics.test(stats.wilcoxon, good, bad, alternative="greater")[1],
    )


def _describe(peaks: pd.DataFrame, domains: list[str]) -> PeakSummary:
    """The paper's Tables 2, 3 and 7."""
    magnitude = {}
    for condition in CONDITIONS:
        rows = peaks.loc[peaks["condition"] == condition]
        rho, p = statistics.test(stats.spearmanr, rows["max_patch_effect"].to_numpy(), rows["gap"].to_numpy())
        magnitude[condition] = RankTest(rho=rho, p=p)
    by_domain = {name: _tests(peaks.loc[peaks["domain"] == name]) for name in domains}
    return PeakSummary(**dict(_tests(peaks)), magnitude_against_gap=magnitude, domains=by_domain)


def _recovery(effects: Effects, gaps: Gaps) -> pd.DataFrame:
    shares = effects / gaps[..., None]
    rows = [
        (condition, layer, *astuple(statistics.mean(shares[:, at, layer])))
        for at, condition in enumerate(CONDITIONS)
        for layer in range(effects.shape[-1])
    ]
    return pd.DataFrame(rows, columns=["condition", "layer", "recovery", "low", "high"]).astype(
        dict.fromkeys(["recovery", "low", "high"], float)
    )


def _grid_table(
    contrast: Contrast, gridded: list[int], grids: list[Float[np.ndarray, "condition layer position"]]
) -> pd.DataFrame:
    """From the start of the user's text. `token` is the neutral prompt's, and `patched_from` its counterpart."""
    rows = []
    for triple, grid in zip(gridded, grids, strict=True):
        *cleans, neutral = contrast.prompts[triple]
        tokens = list(contrast.model.chat.pieces(neutral.ids))
        for condition, clean, cells in zip(CONDITIONS, cleans, grid, strict=True):
            donors, shared = list(contrast.model.chat.pieces(clean.ids)), shared_prefix(clean.ids, neutral.ids)
            for position in range(neutral.start, len(tokens)):
                donor = tokens[position]
                if position >= shared:
                    donor = "" if np.isnan(cells[0, position]) else donors[position - len(tokens)]
                rows += [
                    (triple, condition, layer, position, tokens[position], donor, effect)
                    for layer, effect in enumerate(cells[:, position])
                ]
    return pd.DataFrame(rows, columns=["triple", "condition", "layer", "position", "token", "patched_from", "effect"])
