"""The one answer to which axes, probes, concept, SAE and layer the commands and the page use.

Each is the stored result that the user last looked at, unless their options name another. With none stored, it is the
one that ships in the package for that very model and those settings. Whatever is used is said, and so is any fitting.
Where the answer is in doubt, the command stops and says how to choose.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from math import isclose
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch

from mi_emotions import progress
from mi_emotions.data import cells
from mi_emotions.data.conversations import ConversationLike
from mi_emotions.data.targets import listed
from mi_emotions.errors import InputError
from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.circumplex.result import Circumplex
from mi_emotions.experiments.concept import CONCEPT
from mi_emotions.experiments.concept.result import Concept
from mi_emotions.experiments.features import FEATURES
from mi_emotions.experiments.probes import PROBES, probed
from mi_emotions.experiments.probes.result import READER_FILE, Probes
from mi_emotions.experiments.sae import SAE
from mi_emotions.experiments.steering import STEERING
from mi_emotions.framework import shipped
from mi_emotions.framework.experiment import Experiment
from mi_emotions.framework.folders import stored_records
from mi_emotions.framework.job import checked_store
from mi_emotions.framework.migration import was_made_from
from mi_emotions.framework.origins import agrees, files_digest
from mi_emotions.framework.probe_reader import ProbeReader
from mi_emotions.framework.records import RECORD, DamagedResult, Record, installed_versions, read_record
from mi_emotions.framework.runner import Runner
from mi_emotions.framework.study import Study
from mi_emotions.methods.axes import Axes
from mi_emotions.models.aliases import location
from mi_emotions.models.directions import Direction
from mi_emotions.models.model import REFERENCE_PROMPTS, Model
from mi_emotions.models.model_id import carried
from mi_emotions.store import Store
from mi_emotions.tasks.rating import TextRater

if TYPE_CHECKING:
    import pandas as pd

    from mi_emotions.sae.dictionary import Dictionary

SteeringMix = Sequence[tuple[Direction, float]]
"""Directions to steer by together, each with its strength."""
WHAT_IT_GIVES = {CIRCUMPLEX: "axes", PROBES: "probes"}
REFERENCE_TOKENS = 8
"""How many tokens from the end of each reference prompt stand for typical activations."""


class StoredResult(NamedTuple):
    """A result's folder and its record."""

    place: Path
    record: Record


@dataclass(frozen=True)
class TestedAxis:
    """What a stored `steering` result found for one axis."""

    place: Path
    layer: int
    fluent: Sequence[float]
    """The lowest and highest strength at which replies stayed fluent."""
    verdict: str
    way: str
    """The `way` setting of the test: how the direction was applied."""
    where: str
    """The `where` setting of the test: which tokens were steered."""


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
        self._concepts: dict[str, Concept] = {}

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
        """Return the model, which is loaded on first use."""
        return self.runner.model()

    def say(self, sentence: str) -> None:
        """Tell the user a sentence, unless it has been said already."""
        if sentence not in self.said:
            self.said.append(sentence)
            progress.say(sentence)

    def last_seen(self, experiment: Experiment[Any, Any]) -> StoredResult | None:
        """Return this model's latest result that has the settings which the user named, or None.

        The one in the report comes first. If all that fit are of other weights, only the one in the report can be
        used, and that takes `--carry`. If there is none at all, a shipped one that fits is returned.
        """
        in_report = self.runner.folder / experiment.name / RECORD
        try:
            if in_report.exists():
                read_record(in_report)
        except DamagedResult as error:
            raise InputError(f"{error} Run `mi-emotions {experiment.name}` to make it again.") from error

        candidates = [
            StoredResult(place, record)
            for place, record in stored_records(self.runner.folder, experiment.name)
            if agrees(record.origin, experiment, self.study)
        ]
        for candidate in candidates:
            if self._is_of_this_model(candidate.record):
                return candidate
        if not candidates or candidates[0].place != in_report.parent:
            return self._shipped(experiment)
        if not FEATURES.of(self.study).carry:
            raise InputError(
                f"The result in {in_report.parent} was made on other weights, or with another tokenizer or template, "
                f"than {self.runner.source.name} now has. Run `mi-emotions {experiment.name}` again, or pass "
                "--carry to use it as it is."
            )
        return candidates[0]

    def _shipped(self, experiment: Experiment[Any, Any]) -> StoredResult | None:
        """Return the result that ships in the package for this model, unless the user named other settings."""
        for place, record in shipped.shipped_records(experiment.name):
            if agrees(record.origin, experiment, self.study) and self._is_of_this_model(record):
                return StoredResult(place, record)
        return None

    def _is_of_this_model(self, record: Record) -> bool:
        """Whether a result is of these weights and this tokenizer. The model is loaded only if the revisions differ."""
        if record.model.revision == self.runner.source.revision:
            return True
        model = self.model()
        return model.id.is_same(record.model) and record.tokenizer in ("", model.chat.digest)

    def _stored_or_fitted(self, experiment: Experiment[Any, Any]) -> tuple[Path | None, Any]:
        """Return the place of the result that was last seen, and the result. Only where there is none is one fitted."""
        stored = self.last_seen(experiment)
        if stored is not None:
            return stored.place, experiment.result.load(stored.place)
        self.say(f"No {WHAT_IT_GIVES[experiment]} with these settings are stored, so `{experiment.name}` runs first.")
        result = self.runner.compute_beside(experiment)
        return self.runner.places.get(experiment.name), result

    def _say_source(self, what: str, place: Path | None, record: Record, detail: str = "") -> None:
        """Tell the user which result is being used, and what it was made from."""
        stories = record.settings["stories"]
        made_of = f"{stories} stories" if isinstance(stories, str) else f"{stories['rows']:,} stories of your own"
        source = "that ship with mi-emotions" if shipped.is_shipped(record) else f"in {place or 'memory'}"
        sentence = f"Using the {what} {source}, from {made_of}"
        if record.settings.get("ratings"):
            sentence += " and your own ratings"
        release = record.versions["mi-emotions"]
        if release != installed_versions()["mi-emotions"]:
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
        """The circumplex result: the one that was named, or else the one last seen, or else a new one."""
        if self._plane_folder:
            place = self._plane_folder
            plane = Circumplex.load(place)
        else:
            place, plane = self._stored_or_fitted(CIRCUMPLEX)
        if FEATURES.of(self.study).carry:
            plane = plane.on(self.model())
        self._say_source("axes", place, plane.record)
        return plane

    @property
    def axes(self) -> Axes:
        """The axes that read texts: at the layer that was given, or else the one that the circumplex result shows."""
        return self.plane.axes_at(self.plane.numbers.default_layer if self.layer is None else self.layer)

    @cached_property
    def probes(self) -> Probes:
        """The probes that were last seen, or else new ones."""
        place, probes = self._stored_or_fitted(PROBES)
        if FEATURES.of(self.study).carry:
            probes = probes.on(self.model())
        self._say_source("probes", place, probes.record, f", at layer {probes.numbers.layer}")
        return probes

    def stored_concepts(self) -> dict[str, Path]:
        """Return the folder of the latest concept of each name that was fitted on this model."""
        places: dict[str, Path] = {}
        for place, record in stored_records(self.runner.folder, CONCEPT.name):
            if "name" in record.figures and self._is_of_this_model(record):
                places.setdefault(record.figures["name"], place)
        return places

    def concept(self, name: str) -> Concept:
        """Return the latest stored concept of this name, or the one in the folder that it names.

        One that was read no better than shuffled labels is refused, unless `unchecked` allows it.
        """
        if name not in self._concepts:
            self._concepts[name] = self._open_concept(name)
        return self._concepts[name]

    def _open_concept(self, name: str) -> Concept:
        stored = self.stored_concepts()
        place = stored.get(cells.label(name), Path(name).expanduser())
        if not os.path.isfile(place / RECORD):  # noqa: PTH113  (`Path` raises on a long name)
            known = f"There are: {listed(stored)}." if stored else "`mi-emotions concept FILE` finds one."
            raise InputError(f"No concept {name!r} is stored for this model, and no folder of one is there. {known}")
        concept = Concept.load(place)
        if FEATURES.of(self.study).carry:
            concept = concept.on(self.model())
        concept.require_fits(self.model())
        if concept.failures and not self.unchecked:
            raise InputError(f"{concept.failures[concept.name]}. Pass --unchecked to use it all the same.")
        self.say(f"Using the concept “{concept.name}” in {place}. A text's score is {concept.scale}.")
        return concept

    @cached_property
    def wide_probes(self) -> Probes | None:
        """This model's probes of the whole wide set with their text reader, stored or else shipped, or None."""
        for place, record in [*stored_records(self.runner.folder, PROBES.name), *shipped.shipped_records(PROBES.name)]:
            is_wide = record.settings["stories"] in ("bundled", "wide") and not record.settings.get("emotions")
            if is_wide and READER_FILE in record.files and self._is_of_this_model(record):
                source = "that ships with mi-emotions" if shipped.is_shipped(record) else f"in {place}"
                self.say(f"Emotions are named by the text reader {source}.")
                return Probes.load(place)
        return None

    def rater(self, probes: ProbeReader | None = None, emotions: Sequence[str] | None = None) -> TextRater:
        """Return what scores whole texts on the axes, and on these probes."""
        return TextRater(self.model(), self.axes, probes, emotions, self.unchecked, lambda: self.wide_probes)

    def _sae_source(self) -> str | None:
        """Return the SAE that was named, or else the one last trained or browsed, as a folder or `release:id`."""
        named = FEATURES.of(self.study).sae
        if named:
            return named
        trained = self.last_seen(SAE)
        browsed = self.last_seen(FEATURES)
        if browsed is None:
            return None if trained is None else str(trained.place)

        source = self._browsed_sae(browsed.place, browsed.record)
        if trained is not None and location(source) != location(str(trained.place)):
            raise InputError(
                f"The features in {browsed.place} are of another SAE than the one that was last trained. Name the one "
                f"that you mean: --sae {source} for the features that the report shows, or --sae {trained.place}."
            )
        return source

    def _browsed_sae(self, place: Path, features: Record) -> str:
        """Return the folder or `release:id` of the SAE whose features this result lists."""
        if features.settings["features"]["sae"]:
            as_given = features.inputs if features.inputs else features.settings
            named = as_given["features"]["sae"]
            if _lists_features_of(features, named):
                return named
        else:
            for sae_place, sae_record in stored_records(self.runner.folder, SAE.name):
                if was_made_from(features, sae_record):
                    return str(sae_place)
        raise InputError(f"The SAE of the features in {place} has changed or is no longer there. Name one with --sae.")

    @cached_property
    def sae(self) -> "Dictionary":
        """The SAE to use, with each feature's largest activation."""
        from mi_emotions.sae.dictionary import load_sae  # SAELens takes seconds to import

        source = self._sae_source()
        if source is None:
            raise InputError(
                "No SAE with these settings is stored, so a feature's number stands for nothing yet. Run "
                "`mi-emotions features` and pick one from its report, or name an SAE with --sae."
            )
        dictionary = load_sae(source, self.model().id, carry=FEATURES.of(self.study).carry)
        self.say(f"Using the SAE in {source}, which has {dictionary.d_sae:,} features at layer {dictionary.layer}.")
        if dictionary.model.carried_from:
            self.say(carried("That SAE", dictionary.model))
        return dictionary.with_peaks(self._latent_table(source))

    def _latent_table(self, source: str) -> "pd.DataFrame":
        """Return a table with the peaks of an SAE's features: from its training, or from a stored or new `features`."""
        folder = Path(source).expanduser()
        if (folder / "latents.csv").exists() and (folder / RECORD).exists():
            return SAE.result.load(folder).latents
        for place, record in stored_records(self.runner.folder, FEATURES.name):
            if _lists_features_of(record, source) and (FEATURES.of(self.study).carry or self._is_of_this_model(record)):
                return FEATURES.result.load(place).latents
        self.say("Its features' largest activations are not stored, so `features` runs first.")
        self.runner.study = self.study.updated(FEATURES.name, sae=source)
        return self.runner.compute_beside(FEATURES).latents

    def feature(self, index: int) -> Direction:
        """Return the direction that adds a feature at its largest activation."""
        dictionary = self.sae
        typical_activations = None
        if dictionary.scales_tokens:  # what a feature adds then depends on the token's norm
            by_prompt = self.model().cache(REFERENCE_PROMPTS, [dictionary.layer])[dictionary.layer]
            typical_activations = torch.cat([residuals[-REFERENCE_TOKENS:] for residuals in by_prompt])
        return dictionary.feature(index, dictionary.peak(index), typical_activations)

    def emotions_of_the_axes(self) -> Sequence[str]:
        """Return the emotions that the axes have, or would have if they were fitted now."""
        return self.axes.emotions if self.has(CIRCUMPLEX) else self.study.emotion_names()

    def is_of_the_axes(self, emotion: str) -> bool:
        """Whether an emotion's vector comes from the axes. Any other comes from the probes."""
        return emotion.strip().lower() in self.emotions_of_the_axes()

    def emotion(self, name: str) -> Direction:
        """Return an emotion's vector, from the axes if they have it and otherwise from the probes."""
        if self.is_of_the_axes(name):
            return self.axes.emotion(name.strip())
        return self.probes_with(name).emotion(name)

    def probes_with(self, emotion: str) -> Probes:
        """Return the probes. If they would first have to be fitted, an emotion that they would lack is refused."""
        if not self.has(PROBES) and emotion.strip().lower() not in probed(self.study).emotion_names():
            raise InputError(f"Unknown emotion {emotion!r}: probes from these stories would lack it.")
        return self.probes

    @cached_property
    def tested(self) -> dict[str, TestedAxis]:
        """The latest test of each axis of this plane that `steering` has tested."""
        tests: dict[str, TestedAxis] = {}
        for place, record in stored_records(self.runner.folder, STEERING.name):
            settings = record.settings["steering"]
            for label, dose in STEERING.result.numbers_in(record).dose.items():
                axes = self.plane.axes_at(dose.layer)
                # An axis's σ is measured from its vector, and so tells it from any other, in a result of any format.
                is_this_axis = label in axes.labels and isclose(axes.axis(label).scale, dose.sigma, rel_tol=1e-6)
                if label not in tests and is_this_axis and self._is_of_this_model(record):
                    tests[label] = TestedAxis(
                        place=place,
                        layer=dose.layer,
                        fluent=dose.usable,
                        verdict=record.verdicts[label].verdict,
                        way=settings["way"],
                        where=settings["where"],
                    )
        return tests

    def steering_axes(self, label: str) -> Axes:
        """Return the pair that an axis steers by: at the layer given, else where it was tested, else where it reads."""
        if self.layer is None and label in self.tested:
            return self.plane.axes_at(self.tested[label].layer)
        return self.axes

    def axis(self, label: str) -> Direction:
        """Return an axis to steer by. One that failed its held-out test is refused, unless `unchecked` allows it."""
        axes = self.steering_axes(label)
        if not self.unchecked:
            axes.require_passed("steer", [label])
        return axes.axis(label)

    def test_of(self, direction: Direction, way: str = "add", where: str = "reply") -> TestedAxis | None:
        """Return the test of this very direction, steered in this way, or None if there is none."""
        if direction.name not in ("valence", "arousal"):
            return None
        test = self.tested.get(direction.name)
        if test is None:
            return None
        is_same_steering = test.layer == direction.layer and test.way == way and test.where == where
        return test if is_same_steering else None

    def steering_mix(
        self,
        valence: float = 0,
        arousal: float = 0,
        emotion: str | None = None,
        feature: int | None = None,
        strength: float = 1,
        concept: str | None = None,
    ) -> SteeringMix:
        """Return each direction that is asked for, with its strength.

        `valence` and `arousal` are their own strengths, and `strength` is that of each of the others.
        """
        mix: list[tuple[Direction, float]] = []
        if valence:
            mix.append((self.axis("valence"), valence))
        if arousal:
            mix.append((self.axis("arousal"), arousal))
        if emotion:
            mix.append((self.emotion(emotion), strength))
        if concept:
            mix.append((self.concept(concept).direction, strength))
        if feature is not None:
            mix.append((self.feature(feature), strength))
        return mix

    def say_whether_tested(self, direction: Direction, way: str = "add", where: str = "reply") -> None:
        """Tell the user at which layer a direction steers, and what a stored test found or how to get one."""
        start = f"{direction.name.capitalize()} steers at layer {direction.layer}"
        test = self.test_of(direction, way, where)
        if test is not None:
            low, high = test.fluent
            self.say(f"{start}, as tested in {test.place} ({test.verdict}; fluent from {low:+g} to {high:+g}).")
        elif direction.name not in ("valence", "arousal"):
            self.say(f"{start}, untested: `me.effect` can test it.")
        elif direction.name in self.tested:
            other = self.tested[direction.name]
            how = f"at layer {other.layer}, with --way {other.way} --where {other.where}"
            self.say(f"{start}, untested like this: {other.place} tested it {how}.")
        else:
            self.say(f"{start}, untested: `mi-emotions steering` tests it, and chooses its layer.")

    def stream(
        self, prompt: str | ConversationLike, mix: SteeringMix, max_tokens: int, temperature: float, **how: Any
    ) -> Iterator[str]:
        """Return a reply piece by piece, steered by every direction of the `mix`. `how` goes to `Model.steer`."""
        model = self.model()
        checked_store(model, self.store)
        with ExitStack() as stack:
            for direction, strength in mix:
                stack.enter_context(model.steer(direction, strength, **how))
            # The stream takes the steering that is on now, and keeps it after these blocks have closed.
            return model.stream(prompt, max_tokens, temperature, self.study.seed)


def _lists_features_of(features: Record, source: str) -> bool:
    """Whether a features result is of the SAE that is now in this folder, or that has this `release:id`."""
    digest = files_digest(source)
    if digest:
        return features.data.get("features_files") == digest
    return features.settings["features"]["sae"] == source and "features_files" not in features.data
