"""The text reader: how strongly a whole text or turn shows each emotion, as the model judges when it is asked.

It adds two readings of the cue's last token, with equal weight: linear discriminants that are fitted at a late layer,
and the model's own answer. Each makes mistakes that the other does not.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.methods.auroc import own_label_placements
from mi_emotions.methods.folds import Rows, cross_validated
from mi_emotions.methods.own_answer import OwnAnswer, normalised
from mi_emotions.methods.probes import Labels, Scores, discriminants
from mi_emotions.models.turn_prompts import Asking

SHRINKAGE = 2.0
"""The ridge penalty of the discriminants, in mean variances."""
MIN_ANSWER_AUROC = 0.6
"""The model's own answer is left out if it does no better than this, as it will on labels such as `A` and `B`."""
SMALLEST_SPREAD = 1e-6

AtCue = Float[Tensor, "text 2 d_model"]
"""The residual stream at the cue's last token, at each of a reader's two layers."""


def reader_layers(n_layers: int) -> tuple[int, int]:
    """Return the layer of the discriminants, at seven eighths of the depth, and that of the model's own answer."""
    return 7 * n_layers // 8, n_layers - 1


@dataclass(frozen=True, eq=False)
class TextReader:
    """A linear map from the normalised residual stream at the cue, at two layers, to a value for each emotion."""

    asking: Asking
    layers: tuple[int, int]
    weights: Float[Tensor, "2 emotion d_model"]
    bias: Float[Tensor, " emotion"]
    valence: Float[Tensor, " emotion"]
    """Each emotion's rated valence, from 1 to 9, or NaN if it has no rating."""

    def values(self, at_cue: AtCue) -> Float[Tensor, "text emotion"]:
        """Return each text's value for each emotion. A text's values have a mean of 0."""
        return torch.einsum("tld,led->te", normalised(at_cue), self.weights) + self.bias

    def in_units_of(self, neutral: AtCue) -> "TextReader":
        """Return the reader whose values on these neutral texts have a root mean square of 1.

        All emotions share the one unit, so that the largest value is still the likeliest emotion.
        """
        unit = self.values(neutral).square().mean().sqrt().clamp(min=SMALLEST_SPREAD)
        return replace(self, weights=self.weights / unit, bias=self.bias / unit)

    def to_bytes(self) -> bytes:
        """Return the content of a `reader.safetensors`."""
        description = json.dumps({"asking": self.asking, "layers": self.layers})
        tensors = {"weights": self.weights, "bias": self.bias, "valence": self.valence}
        return safetensors.torch.save({name: tensors[name].contiguous() for name in tensors}, {"reader": description})

    @classmethod
    def load(cls, path: Path) -> "TextReader":
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads(file.metadata()["reader"])
            tensors = {name: file.get_tensor(name).clone() for name in ("weights", "bias", "valence")}
        return cls(Asking(*description["asking"]), tuple(description["layers"]), **tensors)


@dataclass(frozen=True, eq=False)
class FittedReader:
    """A reader, and what it and its control make of the texts that it was fitted on."""

    reader: TextReader
    held_out: Scores
    """Each text's values, with discriminants that were fitted without its unit."""
    own_answer: Scores
    """The logit of each emotion's word, less its mean over the texts."""


def fit_text_reader(
    at_cue: AtCue,
    labels: Labels,
    units: Labels,
    answer: OwnAnswer,
    asking: Asking,
    layers: tuple[int, int],
    valence: Float[Tensor, " emotion"],
) -> FittedReader:
    """Fit the discriminants, and add the model's own answer to them, each scaled to a spread of 1."""
    count = len(valence)
    x = normalised(at_cue[:, 0])

    def score_unseen(seen: Rows) -> Scores:
        return discriminants(x[seen], labels[seen], count, SHRINKAGE).scores(x[~seen]).numpy()

    fitted = discriminants(x, labels, count, SHRINKAGE)
    held_out = cross_validated(score_unseen, units)
    # Discriminants score their own texts too high, so their spread is taken on held-out ones, if there are any.
    has_held_out = np.isfinite(held_out).any()
    spread = max(float(np.nanstd(held_out if has_held_out else fitted.scores(x).numpy())), SMALLEST_SPREAD)

    logits = answer.logits(at_cue[:, 1])
    centred_logits = logits - logits.mean(0)
    answer_scale = 1 / centred_logits.std(0).clamp(min=SMALLEST_SPREAD)
    if not np.mean(own_label_placements(centred_logits.numpy(), labels)) > MIN_ANSWER_AUROC:
        answer_scale = torch.zeros(count)

    weights = torch.stack([fitted.weights / spread, answer.directions * answer_scale[:, None]])
    bias = fitted.bias / spread - logits.mean(0) * answer_scale
    reader = TextReader(asking, layers, weights - weights.mean(1, keepdim=True), bias - bias.mean(), valence)

    summed = torch.from_numpy(held_out) / spread + centred_logits * answer_scale
    return FittedReader(reader, (summed - summed.nanmean(1, keepdim=True)).numpy(), centred_logits.numpy())
