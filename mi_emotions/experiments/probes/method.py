"""What the probes experiment did, in sentences for a paper."""

from mi_emotions.experiments.probes.messages import NUMBERS_PER_TEMPLATE, REPLY_TOKENS
from mi_emotions.experiments.probes.result import Probes, ProbesNumbers
from mi_emotions.framework.paragraph import stories_source
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.report.published import SOFRONIEW


def method(result: Probes) -> str:
    """Return a paragraph for a paper on how the probes were fitted, graded and checked."""
    sentences = [
        _data_sentence(result),
        _vector_sentence(result),
        _probe_sentence(result),
        _reader_sentence(result),
        _grading_sentence(result),
        _messages_sentence(result),
        _stakes_sentence(result.numbers),
    ]
    return " ".join(filter(None, sentences))


def _data_sentence(result: Probes) -> str:
    numbers = result.numbers
    texts = f"{numbers.stories:,} {stories_source(result.record.settings)}"
    if numbers.everyday_texts:
        texts += f" and {numbers.everyday_texts:,} short, model-written everyday texts"
    return (
        f"We read {texts}, each labelled with one of {numbers.emotions} emotions, as the mean over a text's tokens of "
        f"the residual stream at {HookSite(numbers.layer).hook_name}."
    )


def _vector_sentence(result: Probes) -> str:
    settings = result.record.settings["probes"]
    projection = ""
    if result.numbers.neutral_components:
        source = "model-written" if settings["neutral"] == "bundled" else "our own"
        projection = (
            f", and projected out the principal components (n = {result.numbers.neutral_components}) that held "
            f"{settings['neutral_variance']:.0%} of the variance of the tokens of {source} neutral texts"
        )
    return (
        f"Following {SOFRONIEW}, we took each emotion's vector to be the mean of its stories less the mean of all "
        f"emotions{projection}."
    )


def _probe_sentence(result: Probes) -> str:
    if result.text_reader is None:  # such a result has no discriminants either
        return "We used these vectors as linear probes."
    return (
        "As each emotion's probe, we fitted a linear discriminant with a shrunk covariance to the texts' means, and "
        "scaled it by its standard deviation on neutral text."
    )


def _reader_sentence(result: Probes) -> str:
    reader = result.text_reader
    if reader is None:
        return ""
    fitted_layer, answer_layer = reader.layers
    uses_answer = bool(reader.weights[1].any())
    answer = (
        f", to which we added the logit lens for each emotion's word at layer {answer_layer}" if uses_answer else ""
    )
    return (
        "To classify whole texts, we also asked the model how the writer felt, and fitted discriminants at layer "
        f"{fitted_layer} to the token before its one-word answer{answer}."
    )


def _grading_sentence(result: Probes) -> str:
    numbers = result.numbers
    if numbers.held_out.probes.value is None:
        return ""
    if numbers.everyday_texts:
        units = "writer personas of the everyday texts"
    elif result.record.settings["stories"] in ("bundled", "wide"):
        units = "topics"
    else:
        units = "groups of stories, with any topic kept whole"
    interval = "" if numbers.held_out.lead.low is None else ", with a 95% jackknife interval over those units"
    return (
        f"We cross-validated the probes over {numbers.held_out.units:,} {units}, and took the difference between their "
        f"mean held-out AUROC and that of mean differences between TF-IDF vectors{interval}."
    )


def _messages_sentence(result: Probes) -> str:
    if result.situations.empty:
        return ""
    intervals = "" if result.numbers.checks.implied.lead.low is None else ", with 95% jackknife intervals over emotions"
    return (
        f"On {len(result.situations)} model-written messages that only implied an emotion, we compared the probes' "
        "AUROC with TF-IDF's, and correlated their values on the user's last token, on the token before the reply and "
        f"over up to {REPLY_TOKENS} tokens of the model's greedy reply{intervals}."
    )


def _stakes_sentence(numbers: ProbesNumbers) -> str:
    stakes = numbers.checks.stakes
    if not stakes.units:
        return ""
    templates = f"{stakes.units} model-written templates" if stakes.units > 1 else "one model-written template"
    interval = "" if stakes.lead.low is None else ", with a 95% jackknife interval over templates"
    return (
        f"In {templates}, we raised the stakes through {NUMBERS_PER_TEMPLATE} values of a number, and took Spearman's "
        "ρ between the stakes and the matching probe on the token before the reply, less the same ρ where the number "
        f"did not matter{interval}."
    )
