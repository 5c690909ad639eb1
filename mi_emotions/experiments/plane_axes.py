"""Fit the circumplex's axes at any layer, and choose the layer of those that read and steer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions import progress
from mi_emotions.experiments.settings import Study
from mi_emotions.methods.axes import Axes, Site
from mi_emotions.methods.plane import Design
from mi_emotions.methods.readouts import pool
from mi_emotions.methods.statistics import pearson
from mi_emotions.models.model import Model

NEUTRAL_SENTENCE = "The shelf holds several books. The window faces the street. A clock hangs on the wall."
TOP_COMPONENTS = {"cued": 4, "story": 2, "reply": 2}
NEARLY_AS_GOOD = 0.005
"""In mean r."""

Reader = Callable[[int], Float[Tensor, "story width"]]


class Fitter:
    """Fits axes on train and validation topics, under the study's settings."""

    def __init__(self, model: Model, study: Study) -> None:
        self.model, self.settings = model, study.circumplex
        self._neutral = None
        if self.settings.remove_neutral:
            prompt = model.chat.prompt(NEUTRAL_SENTENCE, None, self.settings.question, self.settings.cue)
            self._neutral = pool(model, [prompt], range(model.n_layers))

    def neutral(self, readout: str) -> Callable[[int], Tensor | None]:
        return lambda layer: self._neutral and self._neutral[readout == "cued"][0, layer]

    def _site(self, readout: str, layer: int) -> Site:
        return Site(self.model.id, layer, readout, self.settings.question, self.settings.cue)

    def principal(self, read: Reader, design: Design, readout: str, layer: int) -> Axes:
        cloud = design.cloud(read(layer), "train", "validation", neutral=self.neutral(readout)(layer))
        return cloud.principal(self._site(readout, layer), TOP_COMPONENTS[readout])

    def instrument(self, read: Reader, design: Design, readout: str, layer: int) -> Axes:
        if not design.emotions.rated.any():
            return self.principal(read, design, readout, layer)
        cloud = design.cloud(read(layer), "train", "validation", neutral=self.neutral(readout)(layer))
        return cloud.fitted(self._site(readout, layer))

    def choose(self, read: Reader, design: Design, readout: str) -> int | None:
        """The first layer whose fitted axes rate single validation texts nearly as well as any. The last layers
        read no better, and steering there does little but write to the logits."""
        if not design.emotions.rated.any():
            return None
        rows = design.rows("validation") & design.emotions.rated[design.labels]
        human = design.emotions.ratings[design.labels[rows]]
        merit = []
        for layer in progress.track(range(1, self.model.n_layers), f"Fitting {readout} axes"):
            x = read(layer)
            axes = design.cloud(x, "train", neutral=self.neutral(readout)(layer)).fitted(self._site(readout, layer))
            merit.append(
                np.nan_to_num(pearson(axes.scores(x[torch.from_numpy(rows)]).double().numpy().T, human.T)).mean()
            )
        return next((layer for layer, r in enumerate(merit, 1) if r >= max(merit) - NEARLY_AS_GOOD), None)

    def grade(self, read: Reader, design: Design, readout: str, layer: int) -> dict[str, Any]:
        """On test topics, with each emotion left out of the fit that rates it."""
        if not design.emotions.rated.any():
            return {}
        x, test = read(layer), design.rows("test")
        cloud = design.cloud(x, "train", "validation", neutral=self.neutral(readout)(layer))
        valence, arousal = design.correlations(cloud.left_out_scores(x[test], design.labels[test]))
        return {"layer": layer, "valence": valence, "arousal": arousal}
