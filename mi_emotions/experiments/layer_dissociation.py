"""At what depth does the model track valence, and does bad news come before good?"""

from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

from mi_emotions.experiments.contrast import CONDITIONS, Contrast
from mi_emotions.experiments.results import Result, Verdict, make_record
from mi_emotions.experiments.settings import Study
from mi_emotions.experiments.start import begin, load_for
from mi_emotions.methods import depth, statistics
from mi_emotions.methods.depth import EARLY, MIN_TRIPLES, Depths, Effects, Gaps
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


def layer_dissociation(
    model: Any, study: Study | None = None, *, store: Store | str | Path | None = None, **options: Any
) -> LayerDissociation:
    """`options` change the study: any top-level setting, or any of its `patching` section."""
    study = (study or Study()).updated("patching", **options)
    model = load_for(model, study).precise()
    store = begin(model, store)
    contrast, settings, seed = Contrast(model, study, store), study.patching, study.seed
    by_set, gaps_by_set = contrast.last_token()
    effects, gaps = by_set[..., 0], gaps_by_set[..., 0]
    triples = contrast.triple_table()
    gridded = _across_domains(triples)[: None if settings.positions == "all" else settings.positions]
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

    by_name = {
        name: depth.compare_depths(by_set[..., at], gaps_by_set[..., at], settings.min_gap, seed)
        for at, name in enumerate(contrast.anchors.names)
    }
    overall = next(iter(by_name.values()))
    domains = {str(name): rows.to_numpy() for name, rows in triples.groupby("domain")["triple"] if name}
    opposite = gaps.prod(-1) < 0
    figures = {
        "depths": overall,
        "depths_by_set": by_name,
        "depths_opposite": depth.compare_depths(effects[opposite], gaps[opposite], settings.min_gap, seed),
        "depths_by_domain": {
            name: depth.compare_depths(effects[rows], gaps[rows], settings.min_gap, seed)
            for name, rows in domains.items()
        },
        "readings": {name: _describe(peaks[peaks["reading"] == name], list(domains)) for name in readings},
        "triples": len(triples),
        "left_out": len(triples) - overall.triples,
    }
    notes = contrast.notes()
    if figures["left_out"]:
        notes.append(
            f"{figures['left_out']} of {len(triples)} triples have a gap under {settings.min_gap:g} nats and are "
            "left out of normalised figures."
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
        make_record("patching", model, study, figures, _verdicts(by_name, model.n_layers), notes),
        effects=pd.DataFrame({"effect": effects.ravel()}, cells).reset_index(),
        peaks=peaks,
        depths=contrast.table(gap=gaps, half_recovery_layer=halfway),
        recovery=_recovery(effects[kept], gaps[kept], seed),
        grid=_grid_table(contrast, gridded, [each for each, _ in grids]),
        triples=triples,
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


def _recovery(effects: Effects, gaps: Gaps, seed: int) -> pd.DataFrame:
    shares = effects / gaps[..., None]
    rows = [
        (condition, layer, *astuple(statistics.mean(shares[:, at, layer], seed)))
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


def _verdicts(by_set: dict[str, Depths], n_layers: int) -> dict[str, Verdict]:
    (_, depths), *others = by_set.items()
    unlike = ", ".join(f"{name} ({other.earlier})" for name, other in others if other.earlier != depths.earlier)
    basis = f"On the depth at which last-token patching recovers half of the gap, over at least {MIN_TRIPLES} triples."
    return {
        "earlier": Verdict(
            claim="Bad news is processed earlier than good",
            verdict=depths.earlier,
            evidence=f"Half of the gap is recovered at {depths.good:.1%} of the {n_layers} layers for good news and "
            f"{depths.bad:.1%} for bad; the paired difference is {depths.difference:+.1%} over {depths.triples} "
            "triples." + (f" Other anchor sets disagree: {unlike}." if unlike else ""),
            rule=f"{basis} Holds if the interval of good less bad lies above 0. Does not hold if it reaches 0 and "
            "rules out a lead of one layer.",
        ),
        "early": Verdict(
            claim=f"Bad news is processed early, by the paper's {EARLY[1]:.0%} of depth",
            verdict=depths.early,
            evidence=f"Half of its gap is recovered at {depths.bad:.1%} of depth.",
            rule=f"{basis} Holds if the interval lies at or below {EARLY[1]:.0%}, and does not if it lies above.",
        ),
    }
