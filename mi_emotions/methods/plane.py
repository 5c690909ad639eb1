"""Is there a circumplex? Find principal components at every layer, choose one layer, and judge it on unseen topics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mi_emotions.methods import statistics
from mi_emotions.methods.alignment import Alignment, AxisFit, align, facing, left_out_r
from mi_emotions.methods.geometry import MIN_RATED, Emotions, EmotionVectors, group_means, name_components
from mi_emotions.methods.splits import Split
from mi_emotions.methods.statistics import ALPHA, Estimate, finite, pearson, show_p
from mi_emotions.methods.verdicts import Outcome, Verdict, all_of, decide

MIN_R = 0.5
"""The smallest correlation with human ratings that counts as an axis."""
MIN_RELIABILITY = 0.7
"""The positive control: components must repeat on unseen topics at this correlation for an axis to be refuted."""
EMOTIONS_PER_COMPONENT = 3
"""The number of rated emotions that it takes to test one more component."""
VARIANCE_COMPONENTS = 4
"""The number of components whose share of variance is reported."""
MAX_LISTED = 12
"""The most unrated emotions that a note names."""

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
        """Return which stories have an emotion and are in one of these parts of the split."""
        return self.split.mask(*parts) & (self.labels >= 0)

    def vectors(self, x: Float[Tensor, "story d_model"], *parts: str, neutral: Tensor | None = None) -> EmotionVectors:
        """Return the emotion vectors of these parts of the split, from the readouts `x` of all stories."""
        rows = self.rows(*parts)
        return EmotionVectors(x[rows], self.labels[rows], self.emotions, self.rescale, neutral)

    def testable(self, top: int) -> int:
        """Return how many components to test: `top`, or fewer where so many would fit the few emotions by chance."""
        n_rated = int(self.emotions.rated.sum())
        if n_rated == 0:
            return min(top, len(self.emotions.names) - 1)
        return min(top, max(2, n_rated // EMOTIONS_PER_COMPONENT))

    def means(self, points: Float[np.ndarray, "row n"], part: str) -> Float[np.ndarray, "emotion n"]:
        """Return each emotion's mean point, given one point for each story in that part of the split."""
        labels = self.labels[self.rows(part)]
        return group_means(torch.from_numpy(points), labels, len(self.emotions.names)).numpy()

    def correlations(self, coordinates: Float[np.ndarray, "emotion 2"]) -> tuple[Estimate, Estimate]:
        """Return the correlation of each axis with its human rating, with an interval over the rated emotions."""
        model = coordinates[self.emotions.rated]
        human = self.emotions.ratings[self.emotions.rated]
        valence = statistics.correlation(model[:, 0], human[:, 0])
        arousal = statistics.correlation(model[:, 1], human[:, 1])
        return valence, arousal

    def accuracy(self, correct: Bool[np.ndarray, " row"], part: str = "test") -> Estimate:
        """Return the share of one part's stories that are `correct`. It has an interval if the part was held out.

        A story that is its emotion's only one is nearest to it whatever the model does, and so measures nothing.
        """
        if not self.split.in_sample:
            return statistics.share(correct, self.split.units[self.rows(part)])
        if len(correct) <= len(self.emotions.names):
            return Estimate(None)
        return Estimate(float(correct.mean()))


class _LayerProjection(NamedTuple):
    """One layer of `Projections`."""

    fitted_on: Float[np.ndarray, "emotion component"]
    unseen: Float[np.ndarray, "emotion component"]
    correct: Bool[np.ndarray, " story"]
    variance: Float[np.ndarray, " component"]


@dataclass(frozen=True, eq=False)
class Projections:
    """Principal components fitted on some topics and applied to others, at every layer."""

    fitted_on: Float[np.ndarray, "layer emotion component"]
    """The emotions' coordinates on the topics that the components were fitted on."""
    unseen: Float[np.ndarray, "layer emotion component"]
    """The emotions' coordinates on the other topics."""
    correct: Bool[np.ndarray, "layer story"]
    """Whether each story of the other topics is nearest to its own emotion's vector."""
    variance: Float[np.ndarray, "layer component"]
    """The share of variance that each of the first components explains."""


def _stacked(layers: Sequence[_LayerProjection]) -> Projections:
    return Projections(
        fitted_on=np.stack([layer.fitted_on for layer in layers]),
        unseen=np.stack([layer.unseen for layer in layers]),
        correct=np.stack([layer.correct for layer in layers]),
        variance=np.stack([layer.variance for layer in layers]),
    )


@dataclass(frozen=True, kw_only=True)
class PlaneFit:
    """How well the components of one layer match the human plane.

    The fields with a default are missing from results of format 1.
    """

    layer: int
    top: int | None = None
    """How many components were tested."""
    emotions: int | None = None
    """How many emotions are rated."""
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


class _AxisOutcome(NamedTuple):
    outcome: Outcome
    """The outcome before the positive control is taken into account."""
    control_passed: bool


def _axis_holds(fit: AxisFit) -> bool:
    return fit.p < ALPHA and fit.r.value is not None and fit.r.value >= MIN_R


def _axis_outcomes(alignment: Alignment, reliability: float | None) -> tuple[_AxisOutcome, _AxisOutcome]:
    """Return the outcomes of valence and arousal.

    The positive control is that the components repeat on unseen topics, or with none, that the other axis holds.
    """
    # Noise shrinks r, so the bar that refutes an axis shrinks with it.
    shrinkage = max(reliability, MIN_RELIABILITY) if reliability else 1
    bar = MIN_R * shrinkage

    def axis_outcome(fit: AxisFit, other: AxisFit) -> _AxisOutcome:
        control_passed = _axis_holds(other) if reliability is None else reliability >= MIN_RELIABILITY
        return _AxisOutcome(decide(_axis_holds(fit), fit.at_most < bar), control_passed)

    return axis_outcome(alignment.valence, alignment.arousal), axis_outcome(alignment.arousal, alignment.valence)


def _plane_outcome(alignment: Alignment | None, reliability: float | None) -> Outcome:
    """Apply `PLANE_RULE`. There is no `alignment` where too few emotions are rated."""
    if alignment is None:
        return "inconclusive"
    outcomes: list[Outcome] = []
    for axis in _axis_outcomes(alignment, reliability):
        is_uncontrolled_refutation = axis.outcome == "does not hold" and not axis.control_passed
        outcomes.append("inconclusive" if is_uncontrolled_refutation else axis.outcome)
    is_flat = alignment.weakest_p >= ALPHA or alignment.weakest < MIN_R
    outcomes.append("inconclusive" if is_flat else "holds")
    return all_of(*outcomes)


def _axis_verdict(claim: str, fit: AxisFit, axis: _AxisOutcome, judged: PlaneFit) -> Verdict:
    """Put one axis's outcome into words. A refutation stands only if its positive control passed."""
    evidence = (
        f"r with human ratings is {fit.r} over {judged.emotions} emotions, and {Estimate(fit.left_out)} "
        f"with each left out ({show_p(fit.p)})."
    )
    if axis.outcome == "inconclusive":
        evidence += f" That neither beats chance at r ≥ {MIN_R} nor rules it out."
    if judged.reliability is None:
        missing = (
            "The other axis was not found either, so nothing shows that these vectors could have carried this one."
        )
    else:
        missing = (
            f"The components repeat on unseen topics at only r = {judged.reliability:.2f}, so noise may hide an axis."
        )
    verdict = Verdict(claim=claim, verdict=axis.outcome, evidence=evidence, rule=AXIS_RULE)
    return verdict.controlled(axis.control_passed, missing)


def verdicts(judged: PlaneFit, of: str) -> tuple[Verdict, Verdict, Verdict]:
    """Return the verdicts on the plane, valence and arousal. `of` names the activations, as in `the cued readout`."""
    where = f"the top {judged.top} components of {of} (layer {judged.layer})"
    plane_claim = f"A circumplex lies in {where}"
    valence_claim = f"Valence lies in {where}"
    arousal_claim = f"Arousal lies in {where}"

    alignment = judged.alignment
    if alignment is None:
        untested = f"Fewer than {MIN_RATED} emotions are rated, so nothing was tested."
        return (
            Verdict(claim=plane_claim, verdict=judged.outcome, evidence=untested, rule=PLANE_RULE),
            Verdict(claim=valence_claim, verdict=judged.outcome, evidence=untested, rule=AXIS_RULE),
            Verdict(claim=arousal_claim, verdict=judged.outcome, evidence=untested, rule=AXIS_RULE),
        )

    valence_outcome, arousal_outcome = _axis_outcomes(alignment, judged.reliability)
    valence = _axis_verdict(valence_claim, alignment.valence, valence_outcome, judged)
    arousal = _axis_verdict(arousal_claim, alignment.arousal, arousal_outcome, judged)
    evidence = (
        f"Valence {valence.verdict} and arousal {arousal.verdict}. The human plane's worst direction is matched at "
        f"r = {alignment.weakest:.2f} ({show_p(alignment.weakest_p)})."
    ).replace(" inconclusive", " is inconclusive")
    plane = Verdict(claim=plane_claim, verdict=judged.outcome, evidence=evidence, rule=PLANE_RULE)
    return plane, valence, arousal


class LayerSearch:
    """The principal components of one readout at every layer, from which a layer is chosen and judged."""

    def __init__(
        self,
        read: Callable[[int], Float[Tensor, "story d_model"]],
        layers: Sequence[int],
        dataset: Dataset,
        top: int,
        neutral: Callable[[int], Tensor | None] = lambda layer: None,
    ) -> None:
        """Fit the `top` components at each of the layers.

        `read` gives the stories' readouts at a layer, and `neutral` the mean of neutral texts, if it is to be projected
        out.
        """
        self.dataset = dataset
        self.layers = list(layers)
        self.top = dataset.testable(top)
        validation: list[_LayerProjection] = []
        test: list[_LayerProjection] = []
        for layer in layers:
            readouts = read(layer)
            validation.append(self._project(readouts, neutral(layer), fit_on=["train"], apply_to="validation"))
            test.append(self._project(readouts, neutral(layer), fit_on=["train", "validation"], apply_to="test"))
        self.validation = _stacked(validation)
        self.test = _stacked(test)

    def _project(
        self, readouts: Float[Tensor, "story d_model"], neutral: Tensor | None, fit_on: Sequence[str], apply_to: str
    ) -> _LayerProjection:
        """Fit one layer's components on some parts of the split, and apply them to another."""
        vectors = self.dataset.vectors(readouts, *fit_on, neutral=neutral)
        rows = self.dataset.rows(apply_to)
        unseen = self.dataset.means(vectors.coordinates(readouts[rows], self.top), apply_to)
        correct = vectors.accuracy(readouts[rows], self.dataset.labels[rows])
        variance = vectors.variance_explained[:VARIANCE_COMPONENTS].numpy()
        return _LayerProjection(vectors.own_coordinates(self.top), unseen, correct, variance)

    def _choose(self, candidates: Sequence[int]) -> tuple[int, Alignment | None]:
        """Return the best of the candidate layers, and how it aligns with the human ratings if there are any."""
        indices = [self.layers.index(layer) for layer in candidates]
        emotions = self.dataset.emotions
        if not emotions.rated.any():
            most_accurate = int(self.validation.correct[indices].mean(-1).argmax())
            return candidates[most_accurate], None
        train = self.validation.fitted_on[indices][:, emotions.rated]
        validation = self.validation.unseen[indices][:, emotions.rated]
        test = self.test.unseen[indices][:, emotions.rated]
        best, alignment = align(train, validation, test, emotions.ratings[emotions.rated], self.dataset.seed)
        return candidates[best], alignment

    def judge(self, candidates: Sequence[int]) -> PlaneFit:
        """Choose one of the candidate layers on the validation topics, and judge it on the test topics.

        The choice is the layer that fits the ratings best, or with no ratings, the one that is most accurate.
        """
        dataset = self.dataset
        layer, alignment = self._choose(candidates)
        index = self.layers.index(layer)
        seen = self.test.fitted_on[index]
        unseen = self.test.unseen[index]

        reliability = None
        if not dataset.split.in_sample:
            reliability = float(np.nan_to_num(pearson(seen.T, unseen.T)).min())
        selection = name_components(seen, dataset.emotions.poles)
        return PlaneFit(
            layer=layer,
            top=self.top,
            emotions=int(dataset.emotions.rated.sum()),
            components=(np.abs(selection).argmax(0) + 1).tolist(),
            named=[r.value for r in dataset.correlations(unseen @ selection)],
            variance=self.test.variance[index].tolist(),
            valence=alignment.valence.r if alignment else Estimate(None),
            arousal=alignment.arousal.r if alignment else Estimate(None),
            procrustes=Estimate(self._procrustes_fit(self.plane(layer))),
            accuracy=dataset.accuracy(self.test.correct[index]),
            reliability=reliability,
            alignment=alignment,
            p=max(alignment.valence.p, alignment.arousal.p, alignment.weakest_p) if alignment else None,
            outcome=_plane_outcome(alignment, reliability),
        )

    def plane(self, layer: int) -> Float[np.ndarray, "emotion 2"]:
        """Return the emotions' coordinates on the test topics, in σ.

        They are turned to face the human plane, or with no ratings, lie on the components that best part the poles.
        """
        emotions = self.dataset.emotions
        index = self.layers.index(layer)
        seen = self.test.fitted_on[index]
        unseen = self.test.unseen[index]
        if emotions.rated.any():
            directions = facing(seen[emotions.rated], emotions.ratings[emotions.rated])
        else:
            directions = name_components(seen, emotions.poles)
        sigma = np.maximum((seen @ directions).std(0, ddof=1), 1e-30)
        return unseen @ directions / sigma

    def _procrustes_fit(self, coordinates: Float[np.ndarray, "emotion 2"]) -> float | None:
        """Return the share of the human plane's variance that the best rotation and scale of this one explains."""
        emotions = self.dataset.emotions
        if not emotions.rated.any():
            return None
        rated_coordinates = coordinates[emotions.rated]
        if not np.ptp(rated_coordinates, axis=0).any():  # every emotion lies at one point
            return None
        _, _, disparity = scipy.spatial.procrustes(emotions.ratings[emotions.rated], rated_coordinates)
        return finite(1 - disparity)

    def table(self, readout: str) -> pd.DataFrame:
        """Return a row for each layer, on validation topics and then on test topics.

        It has each rating's r with each emotion left out, the accuracy, and the variance that the components explain.
        """
        rated = self.dataset.emotions.rated
        ratings = self.dataset.emotions.ratings[rated]
        rows = []
        for part, projections in (("validation", self.validation), ("test", self.test)):
            for index, layer in enumerate(self.layers):
                valence_r, arousal_r = left_out_r(projections.unseen[index][rated], ratings)
                row = {
                    "readout": readout,
                    "topics": part,
                    "layer": layer,
                    "valence_r": valence_r,
                    "arousal_r": arousal_r,
                    "accuracy": self.dataset.accuracy(projections.correct[index], part).value,
                }
                for number, share in enumerate(projections.variance[index], 1):
                    row[f"pc{number}_variance"] = share
                rows.append(row)
        return pd.DataFrame(rows).astype({"accuracy": float})


def unrated_notes(emotions: Emotions) -> list[str]:
    """Return a note on what was left out for want of ratings, or none if every emotion is rated."""
    unrated = [name for name, rated in zip(emotions.names, emotions.rated, strict=True) if not rated]
    if not emotions.rated.any():
        return [
            f"Left out for want of ratings for {MIN_RATED} or more emotions: agreement with people, and fitted axes. "
            "Give them with --ratings."
        ]
    if not unrated:
        return []
    listed = ", ".join(unrated[:MAX_LISTED])
    if len(unrated) > MAX_LISTED:
        listed += f" and {len(unrated) - MAX_LISTED} more"
    return [f"Placed, but left out of correlations and fits for want of a rating: {listed}."]


def cosine_table(name: str, emotions: Sequence[str], vectors: Float[Tensor, "emotion d_model"]) -> pd.DataFrame:
    """Return a row for each ordered pair of emotions, with the cosine of their vectors and the `name` of the axes."""
    unit_vectors = torch.nn.functional.normalize(vectors, dim=-1)
    pairs = pd.MultiIndex.from_product([emotions, emotions], names=["emotion", "other"])
    cosines = (unit_vectors @ unit_vectors.T).flatten().numpy()
    return pd.DataFrame({"axes": name, "cosine": cosines}, index=pairs).reset_index()
