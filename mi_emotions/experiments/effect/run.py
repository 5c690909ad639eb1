"""Check what a researcher gave, and put it through the one method for effects."""

from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from mi_emotions.data.texts import Texts
from mi_emotions.errors import InputError, expect
from mi_emotions.experiments.effect import EFFECT, EffectSettings
from mi_emotions.experiments.effect.result import Effect, EffectNumbers
from mi_emotions.experiments.keywords import EffectKeywords
from mi_emotions.framework.job import Job, start_job
from mi_emotions.framework.settings import MAX_PROMPTS, with_keywords
from mi_emotions.methods import effects
from mi_emotions.methods.scorers import Classifier
from mi_emotions.methods.trials import Asked, Choice, ChoiceRunner, Intervention, TrialRunner
from mi_emotions.models.directions import Direction
from mi_emotions.models.loading import AnyModel
from mi_emotions.store import Store

SHARES = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 0.8)
"""Of the residual's norm: the strengths, where none are given."""


Measure = Callable[[list[str]], Sequence[float]] | Classifier | Choice


@with_keywords(EffectSettings)
def effect(
    model: AnyModel,
    direction: Direction,
    prompts: Sequence[Asked] | str | Path,
    outcome: Measure,
    *,
    ask: tuple[str, str] | None = None,
    store: Store | str | Path | None = None,
    **settings: Unpack[EffectKeywords],
) -> Effect:
    """Measure what a direction does to an outcome, beside control directions of the same length.

    Args:
        model: A `Model`, or anything that `load` takes.
        direction: Such as `probes.emotion("desperate")`.
        prompts: Texts or conversations, or a file of them. Every fourth is for finding the fluent range, and a verdict
            needs eight others.
        outcome: A function from a list of replies to a number for each, a `Classifier`, or a `Choice`.
        ask: A request for a low outcome and one for a high outcome, which are added to the prompts as the positive
            control. Without them, the verdict is never `does not hold`.
        store: A folder in which to keep replies, so that a second run resumes, whatever its outcome.
        **settings: Any setting below, or `seed`, which is that of the sampling and of the control directions.

    Example:
        >>> found = me.effect(model, probes.emotion("desperate"), prompts, lambda replies: [len(r) for r in replies])
        >>> found.verdicts["effect"]
    """
    expect(direction, Direction, "direction", "a Direction, such as axes.valence")
    expect(outcome, Callable | Classifier | Choice, "outcome", "a function of the replies, a Classifier or a Choice")
    requests = expect(ask or (), tuple | list, "ask", "a pair of requests")
    if len(requests) not in (0, 2) or not all(isinstance(request, str) for request in requests):
        raise InputError("`ask` must be two requests: one for a low outcome, and one for a high outcome.")

    given = {"direction": direction, "prompts": _prompts(prompts), "outcome": outcome, "ask": requests}
    with start_job(EFFECT, model, None, store, settings, given) as job:
        return run(job)


def run(job: Job[EffectSettings]) -> Effect:
    model = job.model
    settings = job.settings
    direction: Direction = job.given["direction"]
    prompts: list[Asked] = job.given["prompts"]
    outcome: Measure = job.given["outcome"]
    ask: Sequence[str] = job.given["ask"]

    model.prompts(prompts)
    pairs = outcome.pairs(len(prompts)) if isinstance(outcome, Choice) else []
    places = effects.seeded(prompts, job.study.seed, [*map(str, zip(prompts, pairs, strict=False))])
    asked = {seed: prompts[at] for seed, at in places.items()}
    if pairs:
        trial_runner = ChoiceRunner(model, job.store, asked, {seed: pairs[at] for seed, at in places.items()})
    else:
        trial_runner = TrialRunner(model, job.store, asked, settings.max_tokens, settings.temperature)
    push = Intervention(
        direction.name, direction, {name: getattr(settings, name) for name in ("way", "where", "unit", "layers")}, ask
    )
    share, (tuning, reported) = trial_runner.share_of_norm(push), effects.split(asked)
    strengths = settings.strengths or [float(f"{part / share:.2g}") for part in SHARES]

    def scored(table: pd.DataFrame) -> pd.DataFrame:
        return table.assign(outcome=table["choice"] if pairs else _outcomes(outcome, list(table["text"]), job))

    tuned, ranges = effects.fluent_ranges(trial_runner, [push], tuning, strengths)
    tuned = scored(tuned)  # which finds a faulty outcome before the long step
    replies, ranges = effects.dose_response(trial_runner, ranges, reported, settings.controls)
    replies, sign = scored(replies), {"any": 0, "rise": 1, "fall": -1}[settings.expect]
    found = effects.follow(replies, "outcome", *ranges[push].ends, share, sign)
    name = "Log-odds of the first option" if pairs else str(outcome) if isinstance(outcome, Classifier) else "Outcome"
    claim = (
        f"Steering {direction.name} {['changes', 'raises', 'lowers'][sign]} the outcome more than control directions do"
    )
    numbers = EffectNumbers(**dict(found), direction=direction.name, layer=direction.layer, outcome=name)
    repeats = len(prompts) - len(asked)
    notes = [f"{repeats} prompts repeat an earlier one, and were left out."] if repeats else []
    record = job.record(numbers, {"effect": effects.verdict(claim, found, sign)}, notes)
    return Effect(record, effects.means(replies, "outcome"), replies, tuned)


def _prompts(given: Any) -> list[Asked]:
    if isinstance(given, str | PathLike):
        units = (rows for rows in Texts(Path(given)).units() if any(row.text for row in rows))
        given = [rows[0].messages or rows[0].text for rows in units]
    prompts = list(expect(given, Iterable, "prompts", "a list of texts or conversations, or a file"))
    if len(prompts) > MAX_PROMPTS:
        raise InputError(f"Give at most {MAX_PROMPTS:,} prompts.")
    return prompts


def _outcomes(outcome: Any, replies: list[str], job: Job[EffectSettings]) -> np.ndarray:
    if isinstance(outcome, Classifier):
        return outcome.scores(replies, job.store, job.model.device)
    given = outcome(replies)
    try:
        found = np.asarray(given if hasattr(given, "__array__") else list(given), dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError("`outcome` takes a list of replies, and must return a list with a number for each.") from error
    if found.shape != (len(replies),) or not np.isfinite(found).all():
        raise InputError(
            f"`outcome` must return one finite number for each of the {len(replies)} replies that it is given."
        )
    return found
