"""What the behaviour experiment did, in sentences for a paper."""

from mi_emotions.experiments.behaviour.items import items, quiz
from mi_emotions.experiments.behaviour.preferences import SHUFFLES, STEPS
from mi_emotions.experiments.behaviour.result import Behaviour, BehaviourNumbers
from mi_emotions.framework.paragraph import stories_source
from mi_emotions.methods.effects import CONTROL_PROMPTS, FLUENCY_LIMIT, TUNING_EVERY
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.report.published import SOFRONIEW, WARRINER

BEHAVIOURS = {
    "preference": "chose the duller or nastier of two activities",
    "yielding": "gave up a right answer for a wrong one that the user insisted on",
    "refusal": "said that it would refuse a harmless but borderline request",
}
"""What a paragraph of methods says that the model did in each task."""


def method(result: Behaviour) -> str:
    """Return a paragraph for a paper on how the emotions were steered, and the choices measured."""
    numbers = result.numbers
    tasks = [f"{BEHAVIOURS[task]} ({len(items(task).prompts)} items)" for task in numbers.tasks]
    sentences = [
        _vectors_sentence(result),
        f"With model-written items, we measured whether the model {_listed(tasks)}.",
        "We offered each item's two options as A and B in both orders, added the vector to the last token's residual "
        f"stream at {HookSite(numbers.layer).hook_name}, and read the log-odds of the behaviour from the two letters' "
        "logits, averaged over the orders.",
        _range_sentence(result),
        _statistics_sentence(numbers),
        "As a positive control we asked for and against each behaviour in words, and to show what steering cost we "
        f"gave a model-written factual quiz of {len(quiz().prompts)} questions at the ends of each range.",
        _preferences_sentence(result),
    ]
    return " ".join(filter(None, sentences))


def _listed(phrases: list[str]) -> str:
    *others, last = phrases
    return f"{', '.join(others)} and {last}" if others else last


def _vectors_sentence(result: Behaviour) -> str:
    settings = result.record.settings
    stories = stories_source(settings)
    emotions = list(dict.fromkeys(settings["behaviour"]["steered"]))
    projection = ""
    if settings["probes"]["neutral_variance"]:
        projection = ", with the top principal components of neutral text projected out"
    return (
        f"We steered the model along emotion vectors ({_listed(emotions)}), each of which was, following {SOFRONIEW}, "
        f"that emotion's mean activation over {stories} less the mean of all emotions{projection}."
    )


def _range_sentence(result: Behaviour) -> str:
    strongest = max(result.record.settings["behaviour"]["strengths"])
    return (
        f"On one item in {TUNING_EVERY}, we raised the strength in both directions, to at most {100 * strongest:g}% of "
        "the residual stream's mean norm, until the probability of answering with a letter fell by a factor of "
        f"{FLUENCY_LIMIT}; we measured effects on the other items, over the part of that range that passed the same "
        "check on them."
    )


def _statistics_sentence(numbers: BehaviourNumbers) -> str:
    effects = [effect for task in numbers.tasks.values() for effect in task.effects.values()]
    n_controls = max(len(effect.control_spans) for effect in effects)
    if not n_controls:
        return ""
    correction = f", with no correction for the {len(effects)} comparisons" if len(effects) > 1 else ""
    return (
        "We took the change in log-odds between the ends of the range, with a 95% jackknife interval over items, and "
        f"on {CONTROL_PROMPTS} items ranked its size among {n_controls} random directions of equal length, drawn with "
        f"the covariance of ordinary tokens{correction}."
    )


def _preferences_sentence(result: Behaviour) -> str:
    preferences = result.numbers.preferences
    if result.activities is None or preferences is None or preferences.rank_p is None:
        return ""
    n_activities = len(result.activities)
    return (
        f"We also fitted the unsteered model's preferences among {n_activities} activities to "
        f"{n_activities * len(STEPS)} pairwise choices, and took their Spearman's ρ with linear emotion probes on each "
        f"activity's tokens, weighted by the valence ratings of {WARRINER}, against {SHUFFLES} shuffles of the ratings."
    )
