"""Generate stories under many conditions in shared batches, then measure them with no hook on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from mi_emotions.experiments.settings import Study
from mi_emotions.methods import statistics
from mi_emotions.methods.replies import stored_replies
from mi_emotions.methods.scorers import UNAROUSED, Scorer, mask_feelings, repetition
from mi_emotions.methods.statistics import Estimate, Outcome
from mi_emotions.models.chat import Prompt
from mi_emotions.models.directions import Direction, Edit
from mi_emotions.models.generation import Request
from mi_emotions.models.model import MAX_BATCH, Model
from mi_emotions.store import Store, Tensors, even_chunks, gather

AXES = ("valence", "arousal")
RANDOM_DIRECTIONS = 3
MATTERS = 0.3
"""A rank correlation under this is taken as no effect."""
MIN_UNITS = 8
"""Prompts or seeds that a verdict needs."""
SEEDS_APART = 100_000
"""So that two values of the study's seed share no story."""
BEATS_RANDOM = (
    "Holds if the interval of ρ over single stories lies above every random direction's |ρ|. Otherwise it does not "
    f"hold if the interval lies below {MATTERS}."
)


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
        "arousal": Scorer(study.steering.arousal_scorer, device, UNAROUSED),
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
            {
                "axis": t.axis,
                "condition": t.condition,
                "strength": float(t.strength),
                "prompt": t.prompt,
                "seed": t.seed,
                "text": self.model.chat.decode(replies[key]).strip(),
                "direction": t.direction,
                "tokens": len(replies[key]),
                "repetition": repetition(replies[key]),
            }
            for t, key in zip(trials, keys, strict=True)
        ]
        texts = [requests[key].prompt.followed_by(replies[key]) for key in keys]
        return pd.DataFrame(rows).assign(perplexity=self._perplexity(texts)), texts

    def _perplexity(self, replies: Sequence[Prompt]) -> np.ndarray:
        """Of each reply after its prompt, under the unsteered model. NaN for an empty one."""

        def compute(shard: Sequence[Prompt]) -> Tensors:
            return {"loss": torch.stack([losses.mean() for losses in self.model.losses(shard)])}

        place = {reply: at for at, reply in enumerate(sorted(set(replies), key=lambda reply: reply.ids))}
        shards = self.store.map(
            "perplexity", self.model.key(), even_chunks(list(place), MAX_BATCH), compute, "Measuring perplexity"
        )
        return gather(shards, "loss").double().exp().numpy()[[place[reply] for reply in replies]]

    def score(self, axis: str, texts: Sequence[str], masked: bool = False) -> np.ndarray:
        if masked:
            names = self.study.emotion_names()
            texts = [mask_feelings(text, names) for text in texts]
        return self.judges[axis](
            texts, self.store, f"Scoring {axis}" + (" with feeling words masked" if masked else "")
        )

    def score_all(self, stories: pd.DataFrame) -> None:
        """Add the scores that figures use: a random direction is scored on its own axis alone, and only the steered
        stories and their baseline are scored again with feeling words masked."""
        for axis in AXES:
            own = stories["axis"] == axis
            scored, masked = (
                own | (stories["condition"] != "random"),
                own & stories["condition"].isin(["baseline", "steer"]),
            )
            stories[axis] = stories[f"{axis}_masked"] = np.nan
            stories.loc[scored, axis] = self.score(axis, list(stories.loc[scored, "text"]))
            stories.loc[masked, f"{axis}_masked"] = self.score(axis, list(stories.loc[masked, "text"]), masked=True)

    def random_directions(self, like: Direction) -> list[Direction]:
        """At the same layer, and of the same length a unit of strength."""
        generator = torch.Generator().manual_seed(self.study.seed * SEEDS_APART + AXES.index(like.name))
        vectors = torch.nn.functional.normalize(
            torch.randn(RANDOM_DIRECTIONS, len(like.vector), generator=generator), dim=-1
        )
        return [replace(like, name=f"random {n}", vector=vector) for n, vector in enumerate(vectors, 1)]


def rho(stories: Any, column: str, seed: int) -> Estimate:
    """Spearman's ρ of a score with strength, resampling seeds, each of which has one prompt."""
    strengths, scores, seeds = (stories[name].to_numpy() for name in ("strength", column, "seed"))
    return statistics.correlation(strengths, scores, seed, seeds, ranks=True)


def following(stories: Any, axis: str, seed: int) -> dict[str, Any]:
    """How closely the scores of one axis's stories follow strength, and the controls."""
    baseline, steered = (stories[stories["condition"].isin(names)] for names in (["baseline"], ["baseline", "steer"]))
    random = stories[stories["condition"] == "random"].groupby("direction")
    return {
        "units": len(baseline),
        "rho": rho(steered, axis, seed),
        "rho_masked": rho(steered, f"{axis}_masked", seed),
        "rho_other": rho(steered, AXES[axis == AXES[0]], seed),
        "rho_random": [
            rho(pd.concat([rows, baseline[baseline["seed"].isin(rows["seed"])]]), axis, seed).value
            for _, rows in random
        ],
    }


def beats_random(found: dict[str, Any]) -> tuple[Outcome, str]:
    """The outcome of `following`, and its evidence."""
    random = max((abs(value) for value in found["rho_random"] if value is not None), default=0.0)
    outcome = found["rho"].positive(MATTERS, beyond=random) if found["units"] >= MIN_UNITS else "inconclusive"
    return outcome, (
        f"the scorer follows strength with ρ = {found['rho']} ({Estimate(found['rho_masked'].value)} with feeling "
        f"words masked); random directions reach |ρ| = {random:.2f} at most."
    )
