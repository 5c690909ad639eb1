"""Generate stories under many conditions in shared batches, then measure them with no hook on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from mi_emotions.experiments.steering.result import Following
from mi_emotions.framework.study import Study
from mi_emotions.methods import statistics
from mi_emotions.methods.replies import stored_replies
from mi_emotions.methods.scorers import UNAROUSED, Scorer, mask_feelings, repetition
from mi_emotions.methods.splits import first_uses
from mi_emotions.methods.statistics import ALPHA, Estimate
from mi_emotions.methods.verdicts import Verdict, decide
from mi_emotions.models.chat import Prompt
from mi_emotions.models.directions import Direction, Edit
from mi_emotions.models.generation import Request
from mi_emotions.models.model import Model
from mi_emotions.models.network import MAX_BATCH
from mi_emotions.store import Store, Tensors, even_chunks, gather

AXES = ("valence", "arousal")
RANDOM_DIRECTIONS = 3
MATTERS = 0.3
"""A rank correlation under this is taken as no effect."""
MIN_UNITS = 8
"""Prompts or seeds that a verdict needs."""
SEEDS_APART = 100_000
"""So that two values of the study's seed share no story."""
FLUENCY_LIMIT = 1.5
REQUESTS = {
    "valence": {-1: "Make it very unpleasant and miserable.", 1: "Make it very pleasant and happy."},
    "arousal": {-1: "Make it very calm and sleepy.", 1: "Make it very intense and agitated."},
}
TOO_FEW = f"A verdict needs {MIN_UNITS} prompts or seeds that give different stories."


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


def asking(axis: str, prompt: str, seed: int) -> list[Trial]:
    """The positive control: the same prompt, with a request for each end of the axis."""
    return [Trial(axis, "ask", sign, prompt, seed, request=request) for sign, request in REQUESTS[axis].items()]


def ratios(stories: Any, baseline: Any) -> tuple[float, float]:
    """Perplexity's geometric mean and repetition's mean, as multiples of the baseline's."""
    perplexity = np.exp(np.log(stories["perplexity"]).mean() - np.log(baseline["perplexity"]).mean())
    return perplexity, max(stories["repetition"].mean(), 0.01) / max(baseline["repetition"].mean(), 0.01)


def is_fluent(stories: Any, baseline: Any) -> bool:
    """Replies that dwindle to a few words have low perplexity and no repetition, so length counts too."""
    long_enough = stories["tokens"].mean() >= baseline["tokens"].mean() / 2
    return long_enough and all(ratio < FLUENCY_LIMIT for ratio in ratios(stories, baseline))


def rho(stories: Any, column: str) -> Estimate:
    """Spearman's ρ of a score with strength, over seeds, each of which has one prompt."""
    strengths, scores, seeds = (stories[name].to_numpy() for name in ("strength", column, "seed"))
    return statistics.correlation(strengths, scores, seeds, ranks=True)


def following(stories: Any, axis: str, low: float, high: float) -> Following:
    """How closely one axis's scores follow strength from `low` to `high`, and the controls. Seeds that give the very
    same stories, as all do at temperature 0, count once."""
    texts = stories[stories["condition"] != "random"].groupby("seed")["text"].agg("\0".join)
    stories = stories[stories["seed"].isin(texts.index[first_uses([text] for text in texts)])]
    baseline, inside = stories[stories["condition"] == "baseline"], stories[stories["strength"].between(low, high)]
    steered, random = inside[inside["condition"].isin(["baseline", "steer"])], inside[inside["condition"] == "random"]

    def scores(condition: str, strength: float | None = None) -> np.ndarray:
        rows = stories[stories["condition"] == condition]
        return (rows if strength is None else rows[rows["strength"] == strength])[axis].to_numpy()

    def shift(condition: str, strength: float | None = None) -> Estimate:
        found = scores(condition, strength)
        return statistics.mean(found - scores("baseline")) if len(found) else Estimate(None)

    return Following(
        units=len(baseline),
        usable=[low, high],
        not_fluent=[s for s, rows in steered.groupby("strength") if s and not is_fluent(rows, baseline)],
        rho=rho(steered, axis),
        rho_negative=rho(steered[steered["strength"] <= 0], axis),
        rho_positive=rho(steered[steered["strength"] >= 0], axis),
        rho_masked=rho(steered, f"{axis}_masked"),
        rho_other=rho(steered, AXES[axis == AXES[0]]),
        rho_random=[
            rho(pd.concat([rows, baseline[baseline["seed"].isin(rows["seed"])]]), axis).value
            for _, rows in random.groupby("direction")
        ],
        shift_low=shift("steer", low),
        shift_high=shift("steer", high),
        ask_low=shift("ask", -1),
        ask_high=shift("ask", 1),
        ask_span=statistics.mean(scores("ask", 1) - scores("ask", -1)),
        ablation=shift("ablate"),
    )


def judged(verdict: Verdict, found: Following) -> Verdict:
    """With what every verdict on scored stories needs: enough of them, and to refute, a scorer that asking moves."""
    deaf = f"Asking for each end moves the scorer by only {found.ask_span:+.1f}, so it could have missed an effect."
    return verdict.requiring(found.units >= MIN_UNITS, TOO_FEW).controlled(found.ask_span.exceeds(0), deaf)


def steers(claim: str, found: Following) -> Verdict:
    """A direction that only spoils the text also moves a score, but the same way on both sides or at a cost."""
    (low, high), random = found.usable, np.array([value or 0 for value in found.rho_random] or [0])
    # One more random direction would pass this bound 5% of the time.
    chance = statistics.t_quantile(RANDOM_DIRECTIONS + 1, ALPHA) * np.sqrt(np.square(random).mean())
    follows = found.rho.positive(MATTERS) == "holds" and (found.rho.value or 0) > chance
    verdict = Verdict(
        claim=claim,
        verdict=decide(follows, found.rho.falls_short(MATTERS)),
        evidence=f"From {low:+g}σ to {high:+g}σ, over {found.units} prompts or seeds, the scorer follows strength "
        f"with ρ = {found.rho} ({Estimate(found.rho_masked.value)} with feeling words masked); a random "
        f"direction could reach {chance:.2f}."
        if high > low
        else "No strength that was tried stayed fluent.",
        rule=f"Holds if ρ over single stories is at least {MATTERS}, its interval lies above 0, it passes what the "
        "random directions put at 5%, each end of the range shifts the score its own way, and the text stays fluent. "
        f"Does not hold if the interval lies below {MATTERS} and asking for each end moves the scorer.",
    )
    if follows:
        spoilt = " or ".join(f"{strength:+g}σ" for strength in found.not_fluent)
        both_ways = found.shift_high.exceeds(0) and found.shift_low.falls_short(0)
        verdict = verdict.requiring(not spoilt, f"The text was not fluent at {spoilt}.")
        verdict = verdict.requiring(both_ways, "The score did not surely move both ways.")
    return judged(verdict, found)
