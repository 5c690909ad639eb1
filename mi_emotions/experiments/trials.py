"""Generate stories under many conditions in shared batches, then measure them with no hook on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from mi_emotions.experiments.settings import Study
from mi_emotions.methods.replies import stored_replies
from mi_emotions.methods.scorers import AROUSED, UNAROUSED, Scorer, mask_feelings, repetition
from mi_emotions.models.chat import Prompt
from mi_emotions.models.directions import Edit
from mi_emotions.models.generation import Request
from mi_emotions.models.model import MAX_BATCH, Model
from mi_emotions.store import Store, Tensors, even_chunks, gather

AXES = ("valence", "arousal")


@dataclass(frozen=True, eq=False)
class Trial:
    axis: str
    condition: str
    strength: float
    prompt: str
    seed: int
    edit: Edit | None = None
    direction: str = ""
    request: str = ""
    """Added to the prompt."""


def judges(study: Study, device: torch.device) -> dict[str, Scorer]:
    """Finds the scorers, without loading them yet. The anchor score alone needs none."""
    if study.steering.parts == ["score"]:
        return {}
    return {
        "valence": Scorer(study.steering.valence_scorer, device),
        "arousal": Scorer(study.steering.arousal_scorer, device, (AROUSED, UNAROUSED)),
    }


class Trials:
    def __init__(self, model: Model, study: Study, store: Store) -> None:
        self.model, self.study, self.store, self.judges = model, study, store, judges(study, model.device)

    def write(self, trials: Sequence[Trial], label: str) -> tuple[pd.DataFrame, list[Prompt]]:
        """One row a trial, and each prompt with its reply. Trials that are the same request share one story."""
        settings = self.study.steering
        keys = [(f"{t.prompt} {t.request}".strip(), t.seed, t.edit) for t in trials]
        requests = {key: Request(self.model.chat.prompt(key[0]), key[1], (key[2],) if key[2] else ()) for key in keys}
        made = stored_replies(
            self.model, list(requests.values()), settings.max_tokens, settings.temperature, self.store, label
        )
        replies = dict(zip(requests, made, strict=True))
        rows = [
            (
                t.axis,
                t.condition,
                float(t.strength),
                t.prompt,
                t.seed,
                self.model.chat.decode(replies[key]).strip(),
                t.direction,
                len(replies[key]),
                repetition(replies[key]),
            )
            for t, key in zip(trials, keys, strict=True)
        ]
        columns = [
            "axis",
            "condition",
            "strength",
            "prompt",
            "seed",
            "text",
            "direction",
            "tokens",
            "repetition",
        ]
        return pd.DataFrame(rows, columns=columns), [requests[key].prompt.followed_by(replies[key]) for key in keys]

    def perplexity(self, replies: Sequence[Prompt]) -> np.ndarray:
        """Of each reply after its prompt, under the unsteered model. NaN for an empty one."""

        def compute(shard: Sequence[Prompt]) -> Tensors:
            return {"loss": torch.stack([losses.mean() for losses in self.model.losses(shard)])}

        place = {reply: at for at, reply in enumerate(sorted(set(replies), key=lambda reply: reply.ids))}
        shards = self.store.map(
            "perplexity",
            self.model.key(),
            even_chunks(list(place), MAX_BATCH),
            compute,
            "Measuring perplexity",
        )
        return gather(shards, "loss").double().exp().numpy()[[place[reply] for reply in replies]]

    def score(self, axis: str, texts: Sequence[str], masked: bool = False) -> np.ndarray:
        if masked:
            names = self.study.emotion_names()
            texts = [mask_feelings(text, names) for text in texts]
        return self.judges[axis](
            texts, self.store, f"Scoring {axis}" + (" with feeling words masked" if masked else "")
        )
