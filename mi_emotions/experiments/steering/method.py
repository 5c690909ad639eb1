"""What the steering experiment did, in sentences for a paper."""

from mi_emotions.data import builtin
from mi_emotions.experiments.steering.judging import AXES
from mi_emotions.experiments.steering.result import (
    Judged,
    ScoreNumbers,
    Steering,
    SteeringNumbers,
    StoriesNumbers,
)
from mi_emotions.experiments.steering.score import DIRECTION_TRIPLES
from mi_emotions.framework.paragraph import stories_source
from mi_emotions.methods.effects import CONTROL_PROMPTS, FLUENCY_LIMIT
from mi_emotions.models.aliases import public_name
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.report import dose
from mi_emotions.report.published import CIRCUMPLEX_STUDY, VENKATESH


def method(result: Steering) -> str:
    """Return a paragraph for a paper on what was steered and how it was judged, in each part that ran."""
    numbers = result.numbers
    wrote_stories = bool(numbers.stories or numbers.dose)
    sentences = []
    if numbers.score:
        sentences += _score_sentences(result, numbers.score, is_only_part=not wrote_stories)
    if numbers.stories:
        sentences.append(_study_sentence(result, numbers.stories))
    if numbers.dose:
        sentences += _dose_sentences(result)
    if wrote_stories:
        sentences.append(_judges_sentence(result))
        sentences.append(_statistics_sentence(numbers))
    if not sentences:
        return "We steered nothing, since we had no valence or arousal axis together with a model to judge it."
    return " ".join(sentences)


def _score_sentences(result: Steering, score: ScoreNumbers, is_only_part: bool) -> list[str]:
    """Return two sentences, or three if there is room to give the controls one of their own."""
    assert result.sweep is not None
    settings = result.record.settings
    match settings["triples"]:
        case {"rows": rows}:
            triples = f"{min(rows, DIRECTION_TRIPLES)} of our own"
        case _:
            triples = f"{min(len(builtin.triples()), DIRECTION_TRIPLES)} model-written"
    directions = (
        f"Following {VENKATESH}, we took unit directions for good and bad news from the last token's residual stream "
        f"(hook_resid_pre), as mean differences from neutral news in {triples} triples of texts, at the median layers "
        f"of the largest signed patching effect ({score.directions['good'].layer} and {score.directions['bad'].layer})."
    )

    n_prompts = score.prompts or len(set(result.sweep["prompt"]))
    source = "model-written" if settings["neutral_prompts"] == "bundled" else "of our own"
    alphas = result.sweep["alpha"]
    steering = (
        f"We added each to the last token of {n_prompts:,} {source} neutral prompts, at strengths from "
        f"{alphas.min():+g} to {alphas.max():+g}, and measured the change in the mean log-probability of positive less "
        "negative anchor words as the next token"
    )

    n_random = sum(name.startswith("random") for name in set(result.sweep["direction"]))
    interval = "" if score.directions["good"].delta_up.low is None else ", with its 95% interval over prompts,"
    controls = (
        f"compared the mean change at ±{score.alpha:g}{interval} with those along {n_random} random unit directions "
        "and along the anchor words' own unembedding, all at the layer of good news"
    )
    if is_only_part:
        return [directions, f"{steering}.", f"We {controls}."]
    return [directions, f"{steering}; we {controls}."]


def _study_sentence(result: Steering, numbers: StoriesNumbers) -> str:
    assert result.study_stories is not None
    stories = result.study_stories
    strengths = stories.loc[stories["condition"] == "steer", "strength"]
    ablation = stories.loc[stories["condition"] == "ablate", "strength"].max()
    n_seeds = len(set(stories["seed"]))
    seeds = f"{n_seeds} seeds" if n_seeds > 1 else "one seed"
    return (
        f"Following {CIRCUMPLEX_STUDY}, we had the model write a neutral story under {seeds} while we steered "
        f"{' and '.join(numbers.axes)} at {HookSite(numbers.layer).hook_name} along principal components of "
        f"the token means of {stories_source(result.record.settings)}, by {strengths.min():+g} to "
        f"{strengths.max():+g} σ (the standard deviation of the emotions along the axis), or ablated "
        f"{ablation:.0%} of the projection."
    )


def _is_surely_fitted(result: Steering) -> bool:
    """Whether the record shows that the emotions were rated. Without ratings, the axes are principal components."""
    settings = result.record.settings
    study_axes = result.numbers.stories.axes.values() if result.numbers.stories else ()
    if any(axis.agreement is not None for axis in study_axes):
        return True
    return isinstance(settings["stories"], str) and not settings.get("emotions") and not settings.get("ratings")


def _dose_sentences(result: Steering) -> list[str]:
    assert result.tuning is not None
    doses = result.numbers.dose
    settings = result.record.settings["steering"]
    stories = stories_source(result.record.settings)
    origin = "fitted to ratings of the emotions" if _is_surely_fitted(result) else "found"
    layers = " and ".join(f"{axis} at layer {judged.layer}" for axis, judged in doses.items())
    where = "at every position" if settings["where"] == "all" else "from the last prompt token on"
    n_reported = max(judged.units for judged in doses.values())
    source = "model-written" if settings["prompts"] == "bundled" else "of our own"
    unit = "σ" if result.numbers.stories else "the standard deviation of the emotions along the axis"
    chosen = "the range of strengths"
    if settings["layer"] is None:
        chosen = "each axis's layer, by the rank correlation of judged score with strength, and its range of strengths"
    # A result without ranks among control directions is of a release that never narrowed the range.
    is_narrowed = any(judged.rank_p is not None for judged in doses.values())
    narrowing = "; we dropped any end that failed this check on the reported prompts" if is_narrowed else ""
    return [
        f"For a dose-response curve, we took each axis that we had {origin} in {stories}, read where the "
        f"model was about to name the feeling, and {dose.WAYS[settings['way']]} (hook_resid_pre; {layers}) {where}, in "
        f"units of {unit}, while the model answered {n_reported:,} {source} prompts.",
        f"We used separate prompts (n = {len(set(result.tuning['seed']))}) to choose {chosen}, which ended before "
        f"perplexity under the unsteered model or token repetition reached {FLUENCY_LIMIT} times the baseline's, or "
        f"replies shrank to under half its length{narrowing}.",
    ]


def _judges_sentence(result: Steering) -> str:
    settings = result.record.settings["steering"]
    scorers = result.numbers.scorers
    axes_by_judge: dict[str, list[str]] = {}
    for axis in AXES:
        if axis not in scorers:
            continue
        name = scorers[axis].name
        if settings[f"{axis}_scorer"] == "bundled":
            judge = f"a ridge regression on {name} activations, fitted to model-written and partly model-labelled texts"
        elif "/" in settings[f"{axis}_scorer"] and "/" in public_name(name):  # a hub id, and not a folder
            judge = f"the classifier {name}"
        else:
            judge = f"our own classifier of {axis}"
        axes_by_judge.setdefault(judge, []).append(axis)
    judges = [f"{' and '.join(axes)} with {judge}" for judge, axes in axes_by_judge.items()]
    if "second" in scorers:
        judges.append(f"valence also with {scorers['second'].name}")
    return (
        f"We generated up to {settings['max_tokens']} tokens at temperature {settings['temperature']:g}, and scored "
        f"each text, as written and with feeling words masked, for {', and for '.join(judges)}."
    )


def _statistics_sentence(numbers: SteeringNumbers) -> str:
    responses: list[Judged] = list(numbers.dose.values())
    if numbers.stories:
        responses.extend(numbers.stories.axes.values())
    n_controls = max(len(response.control_spans) for response in responses)
    if not n_controls:
        has_controls = any(response.rho_random for response in responses)
        controls = ", and compared it with that along random directions" if has_controls else ""
        return f"We took Spearman's ρ of each score with strength{controls}."

    has_intervals = any(response.span.low is not None for response in responses)
    intervals = ", with 95% jackknife intervals over prompts or seeds" if has_intervals else ""
    return (
        "We took Spearman's ρ of each score with strength and its change between the ends of the range (raw and "
        f"adjusted for perplexity){intervals}; on up to {CONTROL_PROMPTS} prompts or seeds we ranked that change "
        f"among {n_controls} random directions of equal length, drawn with the covariance of ordinary tokens, and as a "
        "positive control we asked for each end in words."
    )
