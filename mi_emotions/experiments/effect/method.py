"""What the effect experiment did, in sentences for a paper."""

from mi_emotions.experiments.effect.result import Effect
from mi_emotions.methods.effects import CONTROL_PROMPTS, FLUENCY_LIMIT
from mi_emotions.report import dose
from mi_emotions.report.blocks import show


def method(result: Effect) -> str:
    """Return what was done, in sentences for a paper."""
    numbers = result.numbers
    settings = result.record.settings["effect"]
    layers = ", ".join(map(str, settings["layers"] or [numbers.layer]))
    places = {"reply": "from the last prompt token on", "all": "at every position"}
    where = places.get(str(settings["where"]), f"at the positions {settings['where']}")
    measure = (
        f"We sampled replies of up to {settings['max_tokens']} tokens at temperature {settings['temperature']:g}, with "
        "one seed for each prompt, and scored each reply."
    )
    if "choice" in result.replies:
        measure = "The outcome was the log-odds of the first of two lettered options, averaged over their two orders."
    low, high = numbers.usable
    sentences = [
        f"We took the direction “{numbers.direction}” and {dose.WAYS[settings['way']]} at layer {layers}, {where}. "
        f"Strength 1 was {show(numbers.share_of_norm, '.1%')} of the residual stream's mean norm.",
        measure,
        f"On {len(set(result.tuning['seed']))} prompts we raised the strength until perplexity under the unsteered "
        f"model, or repetition, reached {FLUENCY_LIMIT} times the baseline's. On {numbers.units} others we measured "
        f"the outcome from strength {low:+g} to {high:+g}, with 95% jackknife intervals over prompts.",
        f"On up to {CONTROL_PROMPTS} of those, we ranked the change among {settings['controls']} random directions of "
        "the same length, drawn with the covariance of ordinary tokens.",
    ]
    if numbers.ask_span.value is not None:
        sentences.append("As a positive control, we asked for a low and for a high outcome in words.")
    if numbers.rivals:
        names = " and ".join(rival.name for rival in numbers.rivals)
        sentences.append(f"We also steered {names} by the same share of the norm, on all of the reported prompts.")
    return " ".join(sentences)
