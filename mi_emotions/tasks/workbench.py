"""The one answer to which axes, probes, SAE and layer `read`, `generate`, `export` and `explore` use.

Each is the stored result that the user last looked at, unless their options name another. Whatever is used is said, and
so is any fitting. Where the answer is in doubt, the command stops and says how to choose.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from math import isclose
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from mi_emotions import progress
from mi_emotions.data.conversations import Conversation
from mi_emotions.errors import InputError
from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.circumplex.result import Circumplex
from mi_emotions.experiments.features import FEATURES
from mi_emotions.experiments.probes import PROBES, probed
from mi_emotions.experiments.probes.result import Probes
from mi_emotions.experiments.sae import SAE
from mi_emotions.experiments.steering import STEERING
from mi_emotions.framework.experiment import Experiment
from mi_emotions.framework.folders import stored_records
from mi_emotions.framework.job import checked_store
from mi_emotions.framework.migration import was_made_from
from mi_emotions.framework.origins import agrees, files_digest
from mi_emotions.framework.records import RECORD, DamagedResult, Record, installed_versions, read_record
from mi_emotions.framework.runner import Runner
from mi_emotions.framework.study import Study
from mi_emotions.methods.axes import Axes
from mi_emotions.models.aliases import location
from mi_emotions.models.directions import Direction
from mi_emotions.models.model import REFERENCE_PROMPTS, Model
from mi_emotions.models.model_id import carried
from mi_emotions.store import Store

if TYPE_CHECKING:
    from mi_emotions.sae.dictionary import Dictionary

Pushes = Sequence[tuple[Direction, float]]
Stored = tuple[Path, Record]
WHAT_IT_GIVES = {CIRCUMPLEX: "axes", PROBES: "probes"}


@dataclass(frozen=True)
class TestedAxis:
    """What a stored `steering` result found for one axis."""

    place: Path
    layer: int
    fluent: Sequence[float]
    verdict: str
    way: str
    where: str


class Workbench:
    """A model with its stored results, to read texts and steer replies with.

    Args:
        study: Names the model. Any other setting that it gives narrows the choice of results.
        plane: A folder with the circumplex result to use.
        layer: The layer of the axes, for reading and for steering.
        unchecked: Whether an axis that failed its held-out test may be used.
    """

    def __init__(
        self, study: Study, plane: Path | None = None, layer: int | None = None, unchecked: bool = False
    ) -> None:
        self.runner = Runner(study)
        self._plane_folder = plane.parent if plane and plane.is_file() else plane
        self.layer = CIRCUMPLEX.of(study).layer if layer is None else layer
        self.unchecked = unchecked
        self.said: list[str] = []
        """A sentence on each thing that has been used so far."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.runner.close()

    @property
    def study(self) -> Study:
        return self.runner.study

    @property
    def store(self) -> Store:
        return self.runner.store

    def model(self) -> Model:
        """The model, which is loaded on first use."""
        return self.runner.model()

    def say(self, sentence: str) -> None:
        if sentence not in self.said:
            self.said.append(sentence)
            progress.say(sentence)

    def last_seen(self, experiment: Experiment[Any, Any]) -> Stored | None:
        """This model's latest result that has the settings which the user named. The one in the report comes first."""
        in_report = self.runner.folder / experiment.name / RECORD
        try:
            if in_report.exists():
                read_record(in_report)
        except DamagedResult as error:
            raise InputError(f"{error} Run `mi-emotions {experiment.name}` to make it again.") from error

        wanted = [
            (place, record)
            for place, record in stored_records(self.runner.folder, experiment.name)
            if agrees(record.origin, experiment, self.study)
        ]
        for place, record in wanted:
            if self._is_of_this_model(record):
                return place, record
        if not wanted or wanted[0][0] != in_report.parent:
            return None
        if not FEATURES.of(self.study).carry:
            raise InputError(
                f"The result in {in_report.parent} was made on other weights, or with another tokenizer or template, "
                f"than {self.runner.source.name} now has. Run `mi-emotions {experiment.name}` again, or pass "
                "--carry to use it as it is."
            )
        return wanted[0]

    def _is_of_this_model(self, record: Record) -> bool:
        if record.model.revision == self.runner.source.revision:
            return True
        model = self.model()
        return model.id.is_same(record.model) and record.tokenizer in ("", model.chat.digest)

    def _stored_or_fitted(self, experiment: Experiment[Any, Any]) -> tuple[Path | None, Any]:
        """The result that was last seen, with its place. Only where there is none is one fitted."""
        if stored := self.last_seen(experiment):
            return stored[0], experiment.result.load(stored[0])
        self.say(f"No {WHAT_IT_GIVES[experiment]} with these settings are stored, so `{experiment.name}` runs first.")
        result = self.runner.compute_beside(experiment)
        return self.runner.places.get(experiment.name), result

    def _say_source(self, what: str, place: Path | None, record: Record, detail: str = "") -> None:
        stories = record.settings["stories"]
        made_of = f"{stories} stories" if isinstance(stories, str) else f"{stories['rows']:,} stories of your own"
        sentence = f"Using the {what} in {place or 'memory'}, from {made_of}"
        if record.settings.get("ratings"):
            sentence += " and your own ratings"
        if (release := record.versions["mi-emotions"]) != installed_versions()["mi-emotions"]:
            sentence += f", as release {release} stored them"
        self.say(f"{sentence}{detail}.")
        if record.model.carried_from:
            self.say(carried("That result", record.model))

    def is_named(self, experiment: Experiment[Any, Any]) -> bool:
        """Whether the user named the very axes or SAE to use."""
        if experiment is SAE:
            return bool(FEATURES.of(self.study).sae)
        return experiment is CIRCUMPLEX and self._plane_folder is not None

    def has(self, experiment: Experiment[Any, Any]) -> bool:
        """Whether the axes, the probes or the SAE can be had without fitting anything."""
        if experiment is SAE:
            return self._sae_source() is not None
        return self.is_named(experiment) or self.last_seen(experiment) is not None

    @cached_property
    def plane(self) -> Circumplex:
        if self._plane_folder:
            place, plane = self._plane_folder, Circumplex.load(self._plane_folder)
        else:
            place, plane = self._stored_or_fitted(CIRCUMPLEX)
        if FEATURES.of(self.study).carry:
            plane = plane.on(self.model())
        self._say_source("axes", place, plane.record)
        return plane

    @property
    def axes(self) -> Axes:
        """Those that read: at the layer that was given, or else at the one that the circumplex result shows."""
        return self.plane.axes_at(self.plane.numbers.default_layer if self.layer is None else self.layer)

    @cached_property
    def probes(self) -> Probes:
        place, probes = self._stored_or_fitted(PROBES)
        if FEATURES.of(self.study).carry:
            probes = probes.on(self.model())
        self._say_source("probes", place, probes.record, f", at layer {probes.numbers.layer}")
        return probes

    def _sae_source(self) -> str | None:
        """The SAE that was named, or else the one that was last trained or browsed, as a folder or `release:id`."""
        if FEATURES.of(self.study).sae:
            return FEATURES.of(self.study).sae
        trained = self.last_seen(SAE)
        browsed = self.last_seen(FEATURES)
        if browsed is None:
            return trained and str(trained[0])

        source = self._browsed_sae(*browsed)
        if trained and location(source) != location(str(trained[0])):
            raise InputError(
                f"The features in {browsed[0]} are of another SAE than the one that was last trained. Name the one "
                f"that you mean: --sae {source} for the features that the report shows, or --sae {trained[0]}."
            )
        return source

    def _browsed_sae(self, place: Path, features: Record) -> str:
        """Where the SAE is whose features this result lists."""
        if features.settings["features"]["sae"]:
            named = (features.inputs or features.settings)["features"]["sae"]
            if _lists_features_of(features, named):
                return named
        else:
            for trained, record in stored_records(self.runner.folder, SAE.name):
                if was_made_from(features, record):
                    return str(trained)
        raise InputError(f"The SAE of the features in {place} has changed or is no longer there. Name one with --sae.")

    @cached_property
    def sae(self) -> "Dictionary":
        from mi_emotions.sae.dictionary import load_sae  # SAELens takes seconds to import

        source = self._sae_source()
        if source is None:
            raise InputError(
                "No SAE with these settings is stored, so a feature's number stands for nothing yet. Run "
                "`mi-emotions features` and pick one from its report, or name an SAE with --sae."
            )
        folder = Path(source).expanduser()
        dictionary = load_sae(source, self.model().id, carry=FEATURES.of(self.study).carry)
        self.say(f"Using the SAE in {source}, which has {dictionary.d_sae:,} features at layer {dictionary.layer}.")
        if dictionary.model.carried_from:
            self.say(carried("That SAE", dictionary.model))

        if (folder / "latents.csv").exists() and (folder / RECORD).exists():
            return dictionary.with_peaks(SAE.result.load(folder).latents)
        for place, record in stored_records(self.runner.folder, FEATURES.name):
            if _lists_features_of(record, source) and (FEATURES.of(self.study).carry or self._is_of_this_model(record)):
                return dictionary.with_peaks(FEATURES.result.load(place).latents)
        self.say("Its features' largest activations are not stored, so `features` runs first.")
        self.runner.study = self.study.updated(FEATURES.name, sae=source)
        return dictionary.with_peaks(self.runner.compute_beside(FEATURES).latents)

    def feature(self, index: int) -> Direction:
        """At its largest activation. An SAE that scales each token by its norm needs tokens to say what it adds."""
        dictionary = self.sae
        tokens = None
        if dictionary.scales_tokens:
            cached = self.model().cache(REFERENCE_PROMPTS, [dictionary.layer])[dictionary.layer]
            tokens = torch.cat([h[-8:] for h in cached])
        return dictionary.feature(index, dictionary.peak(index), tokens)

    def is_of_the_axes(self, emotion: str) -> bool:
        """Whether an emotion's vector comes from the axes. Any other comes from the probes."""
        names = self.axes.emotions if self.has(CIRCUMPLEX) else self.study.emotion_names()
        return emotion.strip().lower() in names

    def emotion(self, name: str) -> Direction:
        if self.is_of_the_axes(name):
            return self.axes.emotion(name.strip())
        if not self.has(PROBES) and name.strip().lower() not in probed(self.study).emotion_names():
            raise InputError(f"Unknown emotion {name!r}: the axes lack it, and so would probes from these stories.")
        return self.probes.emotion(name)

    @cached_property
    def tested(self) -> dict[str, TestedAxis]:
        """For each axis of this plane that `steering` has tested, the latest such test."""
        found: dict[str, TestedAxis] = {}
        for place, record in stored_records(self.runner.folder, STEERING.name):
            settings = record.settings["steering"]
            for label, dose in STEERING.result.numbers_in(record).dose.items():
                axes = self.plane.axes_at(dose.layer)
                # An axis's σ is measured from its vector, and so tells it from any other, in a result of any format.
                is_this_axis = label in axes.labels and isclose(axes.axis(label).scale, dose.sigma, rel_tol=1e-6)
                if label not in found and is_this_axis and self._is_of_this_model(record):
                    how = settings["way"], settings["where"]
                    found[label] = TestedAxis(place, dose.layer, dose.usable, record.verdicts[label].verdict, *how)
        return found

    def steering_axes(self, label: str) -> Axes:
        """The pair from which this axis steers: at the layer given, else where it was tested, else where it reads."""
        if self.layer is None and label in self.tested:
            return self.plane.axes_at(self.tested[label].layer)
        return self.axes

    def axis(self, label: str) -> Direction:
        axes = self.steering_axes(label)
        if not self.unchecked:
            axes.require_passed("steer", [label])
        return axes.axis(label)

    def test_of(self, direction: Direction, way: str = "add", where: str = "reply") -> TestedAxis | None:
        """The test of this very direction, steered in this way."""
        test = self.tested.get(direction.name) if direction.name in ("valence", "arousal") else None
        return test if test and (test.layer, test.way, test.where) == (direction.layer, way, where) else None

    def pushes(
        self,
        valence: float = 0,
        arousal: float = 0,
        emotion: str | None = None,
        feature: int | None = None,
        strength: float = 1,
    ) -> Pushes:
        """Each direction with its strength. `strength` multiplies the emotion and the feature."""
        pushes = [
            (self.axis(label), amount) for label, amount in (("valence", valence), ("arousal", arousal)) if amount
        ]
        if emotion:
            pushes.append((self.emotion(emotion), strength))
        if feature is not None:
            pushes.append((self.feature(feature), strength))
        return pushes

    def say_whether_tested(self, direction: Direction, way: str = "add", where: str = "reply") -> None:
        start = f"{direction.name.capitalize()} steers at layer {direction.layer}"
        if test := self.test_of(direction, way, where):
            low, high = test.fluent
            self.say(f"{start}, as tested in {test.place} ({test.verdict}; fluent from {low:+g} to {high:+g}).")
        elif direction.name not in ("valence", "arousal"):
            self.say(f"{start}, untested: `me.effect` can test it.")
        elif other := self.tested.get(direction.name):
            how = f"at layer {other.layer}, with --way {other.way} --where {other.where}"
            self.say(f"{start}, untested like this: {other.place} tested it {how}.")
        else:
            self.say(f"{start}, untested: `mi-emotions steering` tests it, and chooses its layer.")

    def stream(
        self, prompt: str | Conversation, pushes: Pushes, max_tokens: int, temperature: float, **how: Any
    ) -> Iterator[str]:
        model = self.model()
        checked_store(model, self.store)
        with ExitStack() as stack:
            for direction, amount in pushes:
                stack.enter_context(model.steer(direction, amount, **how))
            return model.stream(prompt, max_tokens, temperature, self.study.seed)


def _lists_features_of(features: Record, source: str) -> bool:
    """Whether a features result is of the SAE that is now in this folder, or that has this `release:id`."""
    if hashed := files_digest(source):
        return features.data.get("features_files") == hashed
    return features.settings["features"]["sae"] == source and "features_files" not in features.data
