"""Fit the bundled judge of valence and arousal to the bundled texts, which are all model-written.

The layers, the texts' weights and the penalty were chosen on the even rows of EmoBank's dev split.
"""

import numpy as np
import torch
from safetensors.torch import save_file
from sklearn.linear_model import Ridge

from mi_emotions.data import builtin
from mi_emotions.methods.scorers import ENCODER_LAYERS, RATER_WEIGHTS, Rater
from mi_emotions.store import Store

PENALTY = 3
"""For each feature."""


def main():
    rated = builtin.WIDE_RATINGS | {builtin.NEUTRAL: (5, 3)}
    rows = [(text, rating, 1) for text, rating in builtin.rated_texts().items()]
    for stories, weight in ((builtin.sentences(), 0.5), (builtin.wide_stories(), 0.25)):
        rows += [(story.text, rated[story.emotion], weight) for story in stories if story.emotion in rated]
    texts, ratings, weights = zip(*rows, strict=True)
    x = Rater(0).features(texts, Store(), torch.device("cpu")).numpy()
    spread = x.std(0).reshape(len(ENCODER_LAYERS), -1)
    spread = np.maximum(spread, np.median(spread, axis=1, keepdims=True)).ravel()
    fit = Ridge(PENALTY * x.shape[1]).fit(x / spread, ratings, weights)
    tensors = {"weights": fit.coef_ / spread, "offset": fit.intercept_}
    save_file(
        {name: torch.tensor(np.ascontiguousarray(array)).float() for name, array in tensors.items()}, RATER_WEIGHTS
    )


if __name__ == "__main__":
    main()
