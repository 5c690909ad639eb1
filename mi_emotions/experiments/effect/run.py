"""Check what a researcher gave, and put it through the one method for effects."""

from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd

from mi_emotions.data.texts import Texts
from mi_emotions.errors import InputError, expect
from mi_emotions.experiments.effect import EFFECT, EffectSettings
from mi_emotions.experiments.effect.result import Effect, EffectNumbers
from mi_emotions.experiments.keywords import EffectKeywords
from mi_emotions.framework.job import Job, start_job
from mi_emotions.framework.settings import MAX_PROMPTS, require_known, with_keywords
from mi_emotions.methods import effects, rivals
from mi_emotions.methods.scorers import Classifier
from mi_emotions.methods.trials import Asked, Choice, ChoiceRunner, Intervention, TrialRunner
from mi_emotions.models.directions import Direction, DirectionLike, as_direction, as_directions
from mi_emotions.models.loading import AnyModel
from mi_emotions.store import Store

DEFAULT_SHARES_OF_NORM = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.6, 0.8)
"""The strengths that are tried where none are given, as shares of the norm of the residual stream."""
EXPECTED_SIGNS = {"any": 0, "rise": 1, "fall": -1}
"""The sign of the claimed change for each value of the setting `expect`. 0 stands for either sign."""
CLAIM_VERBS = {"any": "changes", "rise": "raises", "fall": "lowers"}

ReplyMeasure = Callable[[list[str]], Sequence[float]] | Classifier
"""An outcome that is measured on the text of the replies."""
Measure = ReplyMeasure | Choice
"""Any outcome. A `Choice` is read from the logits."""


@with_keywords(EffectSettings)
def effect(
    model: AnyModel,
    direction: DirectionLike,
    prompts: Sequence[Asked] | str | Path,
    outcome: Measure,
    *,
    ask: tuple[str, str] | None = None,
    against: DirectionLike | Sequence[DirectionLike] = (),
    store: Store | str | Path | None = None,
    **settings: Unpack[EffectKeywords],
) -> Effect:
    """Measure what a direction does to an outcome, beside control directions of the same length.

    Args:
        model: A `Model`, or anything that `load` takes.
        direction: Such as `probes.emotion("desperate")`, or a concept.
        prompts: Texts or conversations, or a file of them. Every fourth is for finding the fluent range, and a verdict
            needs eight others.
        outcome: A function from a list of replies to a number for each, a `Classifier`, or a `Choice`.
        ask: A request for a low outcome and one for a high outcome, which are added to the prompts as the positive
            control. Without them, the verdict is never `does not hold`.
        against: Rival directions, such as valence, as further controls. Each is pushed as hard as the direction, and
            the verdict `distinct` says whether the direction does more than all of them.
        store: A folder in which to keep replies, so that a second run resumes, whatever its outcome.
        **settings: Any setting below, or `seed`, which is that of the sampling and of the control directions.

    Example:
        >>> found = me.effect(model, probes.emotion("desperate"), prompts, lambda replies: [len(r) for r in replies])
        >>> found.verdicts["effect"]
    """
    require_known(settings, EffectKeywords)
    direction = as_direction(direction)
    rival_directions = as_directions(against, "against")
    if len({rival.name for rival in rival_directions}) < len(rival_directions):
        raise InputError("Two directions in `against` have the same name, so their results could not be told apart.")
    expect(outcome, Callable | Classifier | Choice, "outcome", "a function of the replies, a Classifier or a Choice")
    requests = expect(ask, tuple | list, "ask", "a pair of requests") if ask else ()
    if len(requests) not in (0, 2) or not all(isinstance(request, str) for request in requests):
        raise InputError("`ask` must be two requests: one for a low outcome, and one for a high outcome.")

    given = {"direction": direction, "prompts": _read_prompts(prompts), "outcome": outcome, "ask": requests}
    given["against"] = rival_directions
    with start_job(EFFECT, model, None, store, settings, given) as job:
        return run(job)


def run(job: Job[EffectSettings]) -> Effect:
    """Find the fluent range on some prompts, and measure the dose-response on the others, beside control directions."""
    model = job.model
    settings = job.settings
    direction: Direction = job.given["direction"]
    prompts: list[Asked] = job.given["prompts"]
    outcome: Measure = job.given["outcome"]
    ask: Sequence[str] = job.given["ask"]
    rival_directions: Sequence[Direction] = job.given["against"]

    for rival in rival_directions:
        model.require_direction(rival)
    model.prompts(prompts)  # This refuses a faulty prompt before anything is run.
    trial_runner = _trial_runner(job, prompts, outcome)
    steering_options = {"way": settings.way, "where": settings.where, "unit": settings.unit, "layers": settings.layers}
    intervention = Intervention(direction.name, direction, steering_options, ask)
    share_of_norm = trial_runner.share_of_norm(intervention)
    tuning_seeds, reported_seeds = effects.split(trial_runner.prompts)
    strengths = _strengths(settings, share_of_norm)

    tuning, ranges = effects.fluent_ranges(trial_runner, [intervention], tuning_seeds, strengths)
    tuning = _with_outcome(tuning, outcome, job)  # This finds a faulty outcome before the long step.
    replies, ranges = effects.dose_response(trial_runner, ranges, reported_seeds, settings.controls)
    low, high = ranges[intervention].ends
    if rival_directions and high > low:
        of_rivals = rivals.run_rivals(trial_runner, intervention, rival_directions, (low, high), reported_seeds)
        replies = pd.concat([replies, of_rivals], ignore_index=True)
    replies = _with_outcome(replies, outcome, job)

    sign = EXPECTED_SIGNS[settings.expect]
    response = effects.measure_response(replies, "outcome", low, high, share_of_norm, sign)
    numbers = EffectNumbers(
        **dict(response),
        direction=direction.name,
        layer=direction.layer,
        outcome=_outcome_name(outcome),
        rivals=rivals.measure_rivals(replies, "outcome", low, high),
    )
    claim = f"Steering {direction.name} {CLAIM_VERBS[settings.expect]} the outcome more than control directions do"
    verdicts = {"effect": effects.verdict(claim, response, sign)}
    if rival_directions:
        names = " or ".join(rival.name for rival in rival_directions)
        claim = f"Steering {direction.name} changes the outcome more than steering {names} does"
        verdicts["distinct"] = rivals.verdict(claim, verdicts["effect"], numbers.rivals)
    n_repeats = len(prompts) - len(trial_runner.prompts)
    notes = [f"{n_repeats} prompts repeat an earlier one, and were left out."] if n_repeats else []
    return Effect(
        job.record(numbers, verdicts, notes),
        dose=effects.means(replies, "outcome"),
        replies=replies,
        tuning=tuning,
        direction=direction,
    )


def _read_prompts(source: Sequence[Asked] | str | Path) -> list[Asked]:
    """Return the prompts as a list. A file gives one for each of its texts or conversations that is not empty."""
    if isinstance(source, str | PathLike):
        source = list(Texts(Path(source)).prompts())
    prompts = list(expect(source, Iterable, "prompts", "a list of texts or conversations, or a file"))
    if len(prompts) > MAX_PROMPTS:
        raise InputError(f"Give at most {MAX_PROMPTS:,} prompts.")
    return prompts


def _trial_runner(job: Job[EffectSettings], prompts: list[Asked], outcome: Measure) -> TrialRunner:
    """Return what runs each different prompt under its own seed: it writes replies, or for a `Choice` reads logits.

    For a `Choice`, a prompt repeats an earlier one only if its options do too.
    """
    if isinstance(outcome, Choice):
        options = outcome.pairs(len(prompts))
        keys = [str((prompt, pair)) for prompt, pair in zip(prompts, options, strict=True)]
        index_by_seed = effects.seeded(prompts, job.study.seed, keys)
        prompts_by_seed = {seed: prompts[index] for seed, index in index_by_seed.items()}
        options_by_seed = {seed: options[index] for seed, index in index_by_seed.items()}
        return ChoiceRunner(job.model, job.store, prompts_by_seed, options_by_seed)

    index_by_seed = effects.seeded(prompts, job.study.seed)
    prompts_by_seed = {seed: prompts[index] for seed, index in index_by_seed.items()}
    return TrialRunner(job.model, job.store, prompts_by_seed, job.settings.max_tokens, job.settings.temperature)


def _strengths(settings: EffectSettings, share_of_norm: float) -> list[float]:
    """Return the user's strengths, or else the default ones to two significant figures.

    `share_of_norm` is the norm of the steering vector at strength 1, over the mean norm of the residual stream.
    """
    if settings.strengths:
        return settings.strengths
    return [float(f"{share / share_of_norm:.2g}") for share in DEFAULT_SHARES_OF_NORM]


def _outcome_name(outcome: Measure) -> str:
    if isinstance(outcome, Choice):
        return "Log-odds of the first option"
    if isinstance(outcome, Classifier):
        return str(outcome)
    return "Outcome"


def _with_outcome(trials: pd.DataFrame, outcome: Measure, job: Job[EffectSettings]) -> pd.DataFrame:
    """Return a table of trials with the column `outcome` added."""
    if isinstance(outcome, Choice):
        return trials.assign(outcome=trials["choice"])
    return trials.assign(outcome=_measure_replies(outcome, list(trials["text"]), job))


def _measure_replies(outcome: ReplyMeasure, replies: list[str], job: Job[EffectSettings]) -> np.ndarray:
    """Return the outcome of each reply. A researcher's function is refused unless it gives a finite number for each."""
    if isinstance(outcome, Classifier):
        return outcome.scores(replies, job.store, job.model.device)
    returned = outcome(replies)
    try:
        array_like = returned if hasattr(returned, "__array__") else list(returned)
        scores = np.asarray(array_like, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError("`outcome` takes a list of replies, and must return a list with a number for each.") from error
    if scores.shape != (len(replies),) or not np.isfinite(scores).all():
        raise InputError(
            f"`outcome` must return one finite number for each of the {len(replies)} replies that it is given."
        )
    return scores
