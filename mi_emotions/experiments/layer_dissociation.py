"""At what depth does the model track valence, and does bad news come before good?"""

from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

from mi_emotions.experiments.contrast import CONDITIONS, Contrast
from mi_emotions.experiments.flip_test import flip_figures
from mi_emotions.experiments.results import Result, make_record
from mi_emotions.experiments.settings import Study
from mi_emotions.experiments.start import begin, load_for
from mi_emotions.methods import depth, statistics
from mi_emotions.methods.depth import EARLY, MIN_LEAD, MIN_TRIPLES, TOO_FEW, Depths, Effects, Gaps
from mi_emotions.methods.onset import MEASURES, Onsets, differing_spans, find_onsets
from mi_emotions.methods.readouts import capture
from mi_emotions.methods.verdicts import Verdict, agreed
from mi_emotions.models.patching import shared_prefix
from mi_emotions.store import Store

SIGNED, NEGATED, MAGNITUDE = "last token, signed", "last token, score negated", "last token, magnitude"


@dataclass(frozen=True, eq=False, repr=False)
class LayerDissociation(Result):
    experiment = "patching"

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


def layer_dissociation(
    model: Any, study: Study | None = None, *, store: Store | str | Path | None = None, **options: Any
) -> LayerDissociation:
    """`options` change the study: any top-level setting, or any of its `patching` section."""
    study = (study or Study()).updated("patching", **options)
    model = load_for(model, study).precise()
    store = begin(model, store)
    contrast, settings = Contrast(model, study, store), study.patching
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
    onsets, curves = find_onsets(lambda layer: read(layer).unflatten(0, (-1, 3)), model.n_layers, study.seed)

    by_name = {name: depths_of(counted, at) for at, name in enumerate(contrast.anchors.names)}
    overall, domains = next(iter(by_name.values())), sorted(set(triples["domain"]) - {""})
    tested = peaks[counted[peaks["triple"]]]
    figures = {
        "onsets": onsets,
        "tracks_p": max(flip_figures(gaps[counted])["p"], contrast.gaps()[1]),
        "depths": overall,
        "depths_by_set": by_name,
        "depths_opposite": depths_of(gaps.prod(-1) < 0),
        "depths_by_domain": {name: depths_of((triples["domain"] == name).to_numpy()) for name in domains},
        "readings": {name: _describe(tested[tested["reading"] == name], domains) for name in readings},
        "triples": int(counted.sum()),
        "left_out": int(counted.sum()) - overall.triples,
    }
    notes = contrast.notes()
    if figures["left_out"]:
        notes.append(
            f"{figures['left_out']} of {figures['triples']} triples have a gap under {settings.min_gap:g} nats and are "
            "left out of last-token depths."
        )

    if alike := overall.triples - figures["depths_opposite"].triples:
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
        make_record("patching", model, study, figures, verdicts(onsets, by_name, figures["tracks_p"]), notes),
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


def _tests(peaks: Any) -> dict[str, Any]:
    good, bad = (peaks.loc[peaks["condition"] == condition, "top_layer"].to_numpy() for condition in CONDITIONS)
    u, p = statistics.test(stats.mannwhitneyu, good, bad, alternative="greater")
    return {
        "triples": len(good),
        "good_median": np.median(good) if len(good) else None,
        "bad_median": np.median(bad) if len(bad) else None,
        "mann_whitney_u": u,
        "mann_whitney_p": p,
        "wilcoxon_p": statistics.test(stats.wilcoxon, good, bad, alternative="greater")[1],
    }


def _describe(peaks: Any, domains: list[str]) -> dict[str, Any]:
    """The paper's Tables 2, 3 and 7. Its tests are one-sided: good news later than bad."""
    magnitude = {}
    for condition in CONDITIONS:
        rows = peaks[peaks["condition"] == condition]
        rho, p = statistics.test(stats.spearmanr, rows["max_patch_effect"].to_numpy(), rows["gap"].to_numpy())
        magnitude[condition] = {"rho": rho, "p": p}
    return _tests(peaks) | {
        "magnitude_against_gap": magnitude,
        "domains": {name: _tests(peaks[peaks["domain"] == name]) for name in domains},
    }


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


def verdicts(onsets: Onsets, by_set: dict[str, Depths], tracks_p: float) -> dict[str, Verdict]:
    (_, depths), *others = by_set.items()
    unlike = ", ".join(f"{name} ({other.earlier})" for name, other in others if other.earlier != depths.earlier)
    lead, early = f"at least {MIN_LEAD:.0%} of depth before good news", f"within the first {EARLY[1]:.0%} of depth"
    by_lead = f"Holds if the interval of good less bad lies above {MIN_LEAD:.0%}, and does not if it lies below."
    by_depth = f"Holds if bad news's interval lies below {EARLY[1]:.0%}, and does not if it lies above."
    needs = f"It needs {MIN_TRIPLES} different triples, on which the model tracks valence."
    onset = (
        "On the layer at which a pole's gain over the embeddings, on the tokens that differ, reaches half of its "
        f"peak. The gain must be beyond chance, and its two measures must agree. {needs}"
    )
    arrival = f"On the layer at which patching the last token recovers half of the gap. {needs}"
    (good_is_computed, bad_is_computed), strength, share = onsets.computed, onsets.strength, onsets.share
    no_gain = "No layer surely carries {} better than the embeddings do, so there is no onset to place."
    found = {
        "content_earlier": Verdict(
            claim=f"On the content tokens, bad news is computed {lead}",
            verdict=agreed(strength.difference.above(MIN_LEAD), share.difference.above(MIN_LEAD)),
            evidence=f"Over {onsets.triples} triples, bad news leads by {strength.difference:+.0%} of depth in "
            f"strength, and by {share.difference:+.0%} in the share that triples have in common.",
            rule=f"{onset} {by_lead}",
        ).requiring(
            good_is_computed and bad_is_computed, no_gain.format("good news" if bad_is_computed else "bad news")
        ),
        "content_early": Verdict(
            claim=f"On the content tokens, bad news is computed {early}",
            verdict=agreed(strength.bad.below(EARLY[1]), share.bad.below(EARLY[1])),
            evidence=f"Its onset is at {strength.bad:.0%} of depth in strength and {share.bad:.0%} in share; good "
            f"news's is at {strength.good:.0%} and {share.good:.0%}.",
            rule=f"{onset} {by_depth}",
        ).requiring(bad_is_computed, no_gain.format("bad news")),
        "earlier": Verdict(
            claim=f"Bad news reaches the last token {lead}",
            verdict=depths.earlier,
            evidence=f"Half of the gap is recovered at {depths.good:.1%} of depth for good news and "
            f"{depths.bad:.1%} for bad; the paired difference is {depths.difference:+.1%} over {depths.triples} "
            "triples." + (f" Other anchor sets disagree: {unlike}." if unlike else ""),
            rule=f"{arrival} {by_lead}",
        ),
        "early": Verdict(
            claim=f"Bad news reaches the last token {early}",
            verdict=depths.early,
            evidence=f"Half of its gap is recovered at {depths.bad:.1%} of depth.",
            rule=f"{arrival} {by_depth}",
        ),
    }
    blind = f"The model was not shown to track valence on these triples ({statistics.show_p(tracks_p)})."
    return {
        name: verdict.requiring((onsets if "content" in name else depths).triples >= MIN_TRIPLES, TOO_FEW).requiring(
            tracks_p <= statistics.ALPHA, blind
        )
        for name, verdict in found.items()
    }
