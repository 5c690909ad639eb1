"""Is there a circumplex? Find principal components at every layer, choose one layer, and judge it on unseen topics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mi_emotions.methods import statistics
from mi_emotions.methods.alignment import Alignment, align, facing, left_out_r
from mi_emotions.methods.geometry import MIN_RATED, POLES, Emotions, EmotionVectors, group_means, name_components
from mi_emotions.methods.splits import Split
from mi_emotions.methods.statistics import ALPHA, Estimate, finite, pearson, show_p
from mi_emotions.methods.verdicts import Outcome, Verdict, all_of, decide

MIN_R = 0.5
"""The smallest correlation with human ratings that counts as an axis."""
MIN_RELIABILITY = 0.7
EMOTIONS_PER_COMPONENT = 3

AXIS_RULE = (
    f"Holds if r is at least {MIN_R} and p is under {ALPHA}, against a null that permutes what the other rating leaves "
    f"of this one and repeats the choice of layer. Does not hold if r's interval over emotions lies below {MIN_R} at "
    f"every layer searched, and the components repeat on unseen topics at r = {MIN_RELIABILITY} (with no topics held "
    "out: and the other axis holds)."
)
PLANE_RULE = (
    "Holds if both axes hold at one layer, and the direction of the human plane that fits worst passes the same test. "
    "Does not hold if either axis does not."
)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Which emotion each story has, which part of the split it is in, and how axes are fitted."""

    emotions: Emotions
    labels: Int[np.ndarray, " story"]
    split: Split
    rescale: bool = True
    seed: int = 0

    def rows(self, *parts: str) -> Bool[np.ndarray, " story"]:
        return self.split.mask(*parts) & (self.labels >= 0)

    def vectors(self, x: Float[Tensor, "story d_model"], *parts: str, neutral: Tensor | None = None) -> EmotionVectors:
        return EmotionVectors(
            x[self.rows(*parts)], self.labels[self.rows(*parts)], self.emotions, self.rescale, neutral
        )

    def testable(self, top: int) -> int:
        """`top` components, or fewer where so many would fit the few rated emotions by chance."""
        rated = int(self.emotions.rated.sum())
        return min(top, max(2, rated // EMOTIONS_PER_COMPONENT) if rated else len(self.emotions.names) - 1)

    def means(self, points: Float[np.ndarray, "row n"], part: str) -> Float[np.ndarray, "emotion n"]:
        """Of one point for each story in that part of the split."""
        return group_means(torch.from_numpy(points), self.labels[self.rows(part)], len(self.emotions.names)).numpy()

    def correlations(self, coordinates: Float[np.ndarray, "emotion 2"]) -> tuple[Estimate, Estimate]:
        """Of each axis with its human rating, with an interval over the emotions that are rated."""
        ours, human = (x[self.emotions.rated].T for x in (coordinates, self.emotions.ratings))
        return statistics.correlation(ours[0], human[0]), statistics.correlation(ours[1], human[1])

    def accuracy(self, correct: Bool[np.ndarray, " row"], part: str = "test") -> Estimate:
        """Of one part's stories. A story that is its emotion's only one is nearest to it whatever the model does."""
        if self.split.in_sample:
            return Estimate(float(correct.mean()) if len(correct) > len(self.emotions.names) else None)
        return statistics.share(correct, self.split.units[self.rows(part)])


@dataclass(frozen=True, eq=False)
class Projections:
    """Principal components fitted on some topics and applied to others, at every layer."""

    fitted_on: Float[np.ndarray, "layer emotion component"]
    unseen: Float[np.ndarray, "layer emotion component"]
    correct: Bool[np.ndarray, "layer story"]
    variance: Float[np.ndarray, "layer component"]


@dataclass(frozen=True, kw_only=True)
class PlaneFit:
    """The fields with a default are missing from results of format 1."""

    layer: int
    top: int | None = None
    """How many components were tested."""
    emotions: int | None = None
    """How many are rated."""
    components: list[int]
    """Which principal components, counted from 1, best part happy from sad and excited from calm."""
    named: Sequence[float | None] = (None, None)
    """The correlations of those two with human valence and arousal."""
    variance: Sequence[float] = ()
    valence: Estimate
    arousal: Estimate
    procrustes: Estimate
    accuracy: Estimate
    reliability: float | None = None
    """The lowest correlation of a component's coordinates between seen and unseen topics."""
    alignment: Alignment | None = None
    p: float | None
    """The largest of the three tests' p-values."""
    outcome: Outcome


def _axis_outcomes(found: Alignment | None, reliability: float | None) -> list[tuple[Outcome, bool]]:
    """Each axis's outcome, and whether its positive control passed. Noise shrinks r, so the bar shrinks with it."""
    if found is None:
        return [("inconclusive", False)] * 2
    fits = found.valence, found.arousal
    holds = [fit.p < ALPHA and (fit.r.value or 0) >= MIN_R for fit in fits]
    controls = holds[::-1] if reliability is None else [reliability >= MIN_RELIABILITY] * 2
    bar = MIN_R * max(reliability or 1, MIN_RELIABILITY)
    return [(decide(h, fit.at_most < bar), control) for h, fit, control in zip(holds, fits, controls, strict=True)]


def _plane_outcome(found: Alignment | None, reliability: float | None) -> Outcome:
    is_flat = found is None or found.weakest_p >= ALPHA or found.weakest < MIN_R
    axes: list[Outcome] = [
        "inconclusive" if outcome == "does not hold" and not control else outcome
        for outcome, control in _axis_outcomes(found, reliability)
    ]
    return all_of(*axes, "inconclusive" if is_flat else "holds")


def verdicts(judged: PlaneFit, of: str) -> tuple[Verdict, Verdict, Verdict]:
    """On the plane, valence and arousal. `of` names the activations, as in `the cued readout`."""
    found, where = judged.alignment, f"the top {judged.top} components of {of} (layer {judged.layer})"
    plane = Verdict(claim=f"A circumplex lies in {where}", verdict=judged.outcome, evidence="", rule=PLANE_RULE)
    claims = [f"{label.capitalize()} lies in {where}" for label in POLES]
    if found is None:
        unrated = {"evidence": f"Fewer than {MIN_RATED} emotions are rated, so nothing was tested."}
        first, second = (plane.model_copy(update=unrated | {"claim": claim, "rule": AXIS_RULE}) for claim in claims)
        return plane.model_copy(update=unrated), first, second
    missing = (
        "The other axis was not found either, so nothing shows that these vectors could have carried this one."
        if judged.reliability is None
        else f"The components repeat on unseen topics at only r = {judged.reliability:.2f}, so noise may hide an axis."
    )
    valence, arousal = (
        Verdict(
            claim=claim,
            verdict=outcome,
            evidence=f"r with human ratings is {fit.r} over {judged.emotions} emotions, and {Estimate(fit.left_out)} "
            f"with each left out ({show_p(fit.p)})."
            + f" That neither beats chance at r ≥ {MIN_R} nor rules it out."
            * (outcome == "inconclusive"),
            rule=AXIS_RULE,
        ).controlled(control, missing)
        for claim, fit, (outcome, control) in zip(
            claims, (found.valence, found.arousal), _axis_outcomes(found, judged.reliability), strict=True
        )
    )
    evidence = (
        f"Valence {valence.verdict} and arousal {arousal.verdict}. The human plane's worst direction is matched at "
        f"r = {found.weakest:.2f} ({show_p(found.weakest_p)})."
    ).replace(" inconclusive", " is inconclusive")
    return plane.model_copy(update={"evidence": evidence}), valence, arousal


class LayerSearch:
    """One readout at every layer."""

    def __init__(
        self,
        read: Callable[[int], Float[Tensor, "story d_model"]],
        layers: Sequence[int],
        dataset: Dataset,
        top: int,
        neutral: Callable[[int], Tensor | None] = lambda layer: None,
    ) -> None:
        self.dataset, self.layers, self.top = dataset, list(layers), dataset.testable(top)
        trials: dict[str, list[tuple[np.ndarray, ...]]] = {"validation": [], "test": []}
        for layer in layers:
            x = read(layer)
            for part, fit_on in (("validation", ["train"]), ("test", ["train", "validation"])):
                fit, rows = dataset.vectors(x, *fit_on, neutral=neutral(layer)), dataset.rows(part)
                unseen = dataset.means(fit.coordinates(x[rows], self.top), part)
                correct = fit.accuracy(x[rows], dataset.labels[rows])
                trials[part].append(
                    (fit.own_coordinates(self.top), unseen, correct, fit.variance_explained[:4].numpy())
                )
        self.validation, self.test = (Projections(*map(np.stack, zip(*trials[part], strict=True))) for part in trials)

    def judge(self, candidates: Sequence[int]) -> PlaneFit:
        """At the candidate layer that fits the ratings best on validation topics, or with none is most accurate."""
        dataset, emotions, places = self.dataset, self.dataset.emotions, [self.layers.index(at) for at in candidates]
        best, found = int(self.validation.correct[places].mean(-1).argmax()), None
        if emotions.rated.any():
            parts = self.validation.fitted_on, self.validation.unseen, self.test.unseen
            train, validation, test = (part[places][:, emotions.rated] for part in parts)
            best, found = align(train, validation, test, emotions.ratings[emotions.rated], dataset.seed)
        seen, unseen = self.test.fitted_on[places[best]], self.test.unseen[places[best]]
        reliability = None if dataset.split.in_sample else float(np.nan_to_num(pearson(seen.T, unseen.T)).min())
        selection = name_components(seen, emotions.poles)
        return PlaneFit(
            layer=candidates[best],
            top=self.top,
            emotions=int(emotions.rated.sum()),
            components=(np.abs(selection).argmax(0) + 1).tolist(),
            named=[r.value for r in dataset.correlations(unseen @ selection)],
            variance=self.test.variance[places[best]].tolist(),
            valence=found.valence.r if found else Estimate(None),
            arousal=found.arousal.r if found else Estimate(None),
            procrustes=Estimate(self._plane_fit(self.plane(candidates[best]))),
            accuracy=dataset.accuracy(self.test.correct[places[best]]),
            reliability=reliability,
            alignment=found,
            p=max(found.valence.p, found.arousal.p, found.weakest_p) if found else None,
            outcome=_plane_outcome(found, reliability),
        )

    def plane(self, layer: int) -> Float[np.ndarray, "emotion 2"]:
        """The test topics' emotions in σ: turned to face the human plane, or with no ratings on the named axes."""
        emotions, at = self.dataset.emotions, self.layers.index(layer)
        seen, unseen = self.test.fitted_on[at], self.test.unseen[at]
        turn = name_components(seen, emotions.poles)
        if emotions.rated.any():
            turn = facing(seen[emotions.rated], emotions.ratings[emotions.rated])
        return unseen @ turn / np.maximum((seen @ turn).std(0, ddof=1), 1e-30)

    def _plane_fit(self, coordinates: Float[np.ndarray, "emotion 2"]) -> float | None:
        """The share of the human plane's variance that the best rotation and scale of this one explains."""
        emotions = self.dataset.emotions
        if not emotions.rated.any() or not np.ptp(coordinates[emotions.rated], axis=0).any():
            return None
        return finite(1 - scipy.spatial.procrustes(emotions.ratings[emotions.rated], coordinates[emotions.rated])[2])

    def table(self, readout: str) -> pd.DataFrame:
        """Each layer on each part of the split: r with each emotion left out, accuracy and variance explained."""
        emotions, rows = self.dataset.emotions, []
        for part, transfer in (("validation", self.validation), ("test", self.test)):
            for at, layer in enumerate(self.layers):
                valence, arousal = left_out_r(transfer.unseen[at][emotions.rated], emotions.ratings[emotions.rated])
                row = {"readout": readout, "topics": part, "layer": layer, "valence_r": valence, "arousal_r": arousal}
                shares = {f"pc{n}_variance": share for n, share in enumerate(transfer.variance[at], 1)}
                rows.append(row | {"accuracy": self.dataset.accuracy(transfer.correct[at], part).value} | shares)
        return pd.DataFrame(rows).astype({"accuracy": float})


def unrated_notes(emotions: Emotions) -> list[str]:
    unrated = [name for name, rated in zip(emotions.names, emotions.rated, strict=True) if not rated]
    if not emotions.rated.any():
        return [
            f"Left out for want of ratings for {MIN_RATED} or more emotions: agreement with people, and fitted axes. "
            "Give them with --ratings."
        ]
    listed = ", ".join(unrated[:12]) + (f" and {len(unrated) - 12} more" if len(unrated) > 12 else "")
    return [f"Placed, but left out of correlations and fits for want of a rating: {listed}."] if unrated else []


def cosine_table(name: str, emotions: Sequence[str], vectors: Float[Tensor, "emotion d_model"]) -> pd.DataFrame:
    unit = torch.nn.functional.normalize(vectors, dim=-1)
    pairs = pd.MultiIndex.from_product([emotions] * 2, names=["emotion", "other"])
    return pd.DataFrame({"axes": name, "cosine": (unit @ unit.T).flatten().numpy()}, pairs).reset_index()
