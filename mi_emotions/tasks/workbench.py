"""A model with its stored results, to read texts and steer replies with."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from mi_emotions import progress
from mi_emotions.data import builtin
from mi_emotions.data.conversations import Conversation
from mi_emotions.data.texts import Texts
from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.circumplex.result import Circumplex
from mi_emotions.experiments.features import FEATURES
from mi_emotions.experiments.probes import PROBES
from mi_emotions.experiments.probes.result import MARK_KEY, MAX_SHOWN
from mi_emotions.experiments.sae import SAE
from mi_emotions.files import atomic, write_atomically
from mi_emotions.framework.job import begin
from mi_emotions.framework.runner import Runner
from mi_emotions.framework.study import Study
from mi_emotions.methods.axes import Axes
from mi_emotions.models.directions import Direction
from mi_emotions.models.identity import carried
from mi_emotions.models.model import ORDINARY_PROMPTS
from mi_emotions.tasks.reading import Agreement, Reader, Reading, refuse_long_rows

if TYPE_CHECKING:
    from mi_emotions.sae.dictionary import Dictionary

MAX_COLOURED = 200
Pushes = Sequence[tuple[Direction, float]]


class Workbench(Runner):
    """Its axes are those that the study's settings make, or those stored in the folder `plane`."""

    def __init__(self, study: Study, plane: Path | None = None, layer: int | None = None) -> None:
        super().__init__(study)
        self._plane_folder, self._layer = plane and (plane.parent if plane.is_file() else plane), layer

    @cached_property
    def plane(self) -> Circumplex:
        if self._plane_folder is None:
            return self.for_use(CIRCUMPLEX)
        self.places[CIRCUMPLEX.name] = self._plane_folder
        plane = Circumplex.load(self._plane_folder)
        plane = plane.on(self.model()) if self.study.features.carry else plane
        if plane.record.model.carried_from:
            progress.say(carried("This pair of axes", plane.record.model))
        return plane

    @property
    def axes(self) -> Axes:
        """At the layer given, else the study's, else the one chosen on validation topics."""
        given = self._layer, self.study.circumplex.layer, self.plane.numbers.chosen_layer
        return self.plane.axes_at(next(layer for layer in given if layer is not None))

    def axes_source(self) -> str:
        axes, stories = self.axes, self.plane.record.settings["stories"]
        scale = "from 1 to 9" if axes.unit == "rating" else "in σ, since there are no ratings to fit"
        made_of = f"{stories} stories" if isinstance(stories, str) else f"{stories['rows']:,} stories of your own"
        return (
            f"Scores are {scale}, at layer {axes.site.layer} of the axes in "
            f"{self.places.get(CIRCUMPLEX.name, 'memory')}, from {made_of}."
        )

    @cached_property
    def dictionary(self) -> "Dictionary":
        """The user's SAE if one is named, or else the trained one."""
        from mi_emotions.sae.dictionary import load_sae  # SAELens takes seconds to import

        named = self.study.features
        return load_sae(named.sae, self.model().id, carry=named.carry) if named.sae else self.for_use(SAE).dictionary

    def peak(self, index: int) -> float:
        """A feature's largest activation."""
        latents = self.for_use(FEATURES).latents if self.study.features.sae else self.for_use(SAE).latents
        return float(max(latents.loc[latents["feature"] == index, "peak"], default=0)) or 1.0

    def feature(self, index: int) -> Direction:
        """At its largest activation. Only another's SAE may need tokens to say what a feature writes."""
        if not self.study.features.sae:
            return self.for_use(SAE).feature(index)
        layer = self.dictionary.layer
        tokens = self.model().cache(ORDINARY_PROMPTS, [layer])[layer]
        return self.dictionary.feature(index, self.peak(index), torch.cat([h[-8:] for h in tokens]))

    def probe_names(self) -> set[str]:
        """The emotions that the probes have and the axes lack."""
        if self.study.stories != "bundled" or self._plane_folder:
            return set()
        return {story.emotion for story in builtin.wide_stories()} - set(self.study.emotion_names())

    def pushes(
        self,
        valence: float = 0,
        arousal: float = 0,
        emotion: str | None = None,
        feature: int | None = None,
        strength: float = 1,
        layer: int | None = None,
    ) -> Pushes:
        """`strength` multiplies the emotion and the feature. `layer` is that of the axes, if not their own."""

        def axes() -> Axes:
            return self.axes if layer is None else self.plane.axes_at(layer)

        pushes = [
            (axes().axis(label), amount) for label, amount in (("valence", valence), ("arousal", arousal)) if amount
        ]
        if emotion:
            source = self.for_use(PROBES) if emotion.lower() in self.probe_names() else axes()
            pushes.append((source.emotion(emotion), strength))
        return pushes + ([] if feature is None else [(self.feature(feature), strength)])

    def stream(
        self, prompt: str | Conversation, pushes: Pushes, max_tokens: int, temperature: float, **how: Any
    ) -> Iterator[str]:
        model = self.model()
        begin(model, self.store)
        with ExitStack() as stack:
            for direction, amount in pushes:
                stack.enter_context(model.steer(direction, amount, **how))
            return model.stream(prompt, max_tokens, temperature, self.study.seed)

    def read(
        self,
        texts: Texts,
        csv: Path | None = None,
        html: Path | None = None,
        unchecked: bool = False,
        probes: str | None = None,
    ) -> Iterator[str]:
        """Write the files that are named, and yield the lines to show: each row's unless they go to a table."""
        if not (self._plane_folder or self.is_stored(CIRCUMPLEX)):  # before minutes are spent on axes
            refuse_long_rows(self.model(), self.study.circumplex.question, self.study.circumplex.cue, texts)
        emotions = None if probes in (None, "all") else str(probes).split(",")
        fitted, axes = self.for_use(PROBES) if probes else None, self.axes
        reader, agreement, first = Reader(self.model(), axes, fitted, emotions, unchecked), Agreement(texts, axes), []
        refuse_long_rows(self.model(), axes.site.question, axes.site.cue, texts)
        names = [fitted.shown(name) for name in reader.index] if fitted else []
        with ExitStack() as stack:
            if out := csv and stack.enter_context(atomic(csv)):
                out.write(texts.header(texts.new_columns(reader.columns)))
            for rows, readings in reader.batches(texts, self.store):
                for row, reading, cells in zip(rows, readings, reader.cells(readings, 3), strict=True):
                    agreement.add(row, reading)
                    first += [(row, reading)] * (len(first) < MAX_COLOURED and bool(row.text))
                    if out:
                        out.write(texts.line(row, cells))
                    elif not texts.rated:
                        turn = (
                            f"{row.cells['conversation']:>3}.{row.turn:<3}{row.cells['role']:<11}"
                            if row.messages
                            else ""
                        )
                        yield (
                            f"{turn}{_scores(axes, names, reading):<40}  "
                            f"{row.text[:70]!r}{'...' * (len(row.text) > 70)}"
                        )
        if html:
            from mi_emotions.tasks.colouring import colour_rows  # which imports matplotlib

            page = colour_rows(self.model(), self.plane.all_axes["tokens"], [row for row, _ in first], fitted, emotions)
            unit = "1 to 9" if axes.unit == "rating" else "σ"
            paths = {
                f"{label.capitalize()} ({unit})": [found[at] for _, found in first]
                for at, label in enumerate(axes.labels)
            }
            paths |= {
                f"{name} (σ)": [found.probes[at] for _, found in first]
                for at, name in enumerate(names)
                if name in page.tokens
            }
            write_atomically(
                html,
                replace(page, titles=[_scores(axes, names, found) for _, found in first], paths=paths).html().encode(),
            )
            yield f"Coloured {len(first):,} of {texts.count:,} {'turns' if texts.is_chat else 'texts'} in {html}"
        if csv:
            yield f"Wrote {texts.count:,} rows to {csv}"
        yield from agreement.lines()
        progress.say("\n".join([*reader.withheld(), *[MARK_KEY] * bool(reader.weak), self.axes_source()]))


def _scores(axes: Axes, probes: Sequence[str], reading: Reading) -> str:
    """Of many probes, the three highest."""
    scores = [f"{label} {'-' if x != x else f'{x:.2f}'}" for label, x in zip(axes.labels, reading[:2], strict=True)]
    values = list(zip(probes, reading.probes, strict=False))
    values = sorted(values, key=lambda pair: -pair[1])[:3] if len(values) > MAX_SHOWN else values
    return "  ".join(
        [*scores, f"{reading.emotion:<10}" if values else reading.emotion, *(f"{name} {x:+.1f}σ" for name, x in values)]
    )
