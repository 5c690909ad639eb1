"""What the patching experiment did, in sentences for a paper."""

from mi_emotions.experiments.patching.result import (
    LayerDissociation,
    PatchingNumbers,
)
from mi_emotions.methods.onset import RESAMPLES, Onsets
from mi_emotions.report.published import VENKATESH


def method(result: LayerDissociation) -> str:
    """Return a paragraph for a paper on what was patched, and how depths were compared."""
    numbers = result.numbers
    source = "model-written" if result.record.settings["triples"] == "bundled" else "of our own"
    checked = ""
    if numbers.tracks_p is not None:
        checked = ", and tested whether this score tracked valence, against swapped labels and against random tokens"
    sentences = [
        f"We used {numbers.triples:,} {source} triples, each of which was good, bad and neutral news on one subject; "
        "nothing was fitted, so we held none out.",
        f"Following {VENKATESH}, we scored each text by the mean log-probability of positive anchor words as the "
        f"reply's first token, less that of negative ones{checked}.",
        _patching_sentence(result),
        _arrival_sentence(result),
        *_onset_sentences(numbers.onsets),
        _top_layer_sentence(numbers),
    ]
    return " ".join(filter(None, sentences))


def _patching_sentence(result: LayerDissociation) -> str:
    n_grids = len(set(result.grid["triple"]))
    grids = f", and for {n_grids:,} of the triples we also patched each position in turn" if n_grids else ""
    return (
        f"At each of the {result.record.model.n_layers} layers, we patched the last token's residual stream "
        f"(hook_resid_pre) from the good or the bad prompt into the neutral one{grids}."
    )


def _arrival_sentence(result: LayerDissociation) -> str:
    numbers = result.numbers
    depths = numbers.depths
    min_gap = result.record.settings["patching"]["min_gap"]
    criterion = f"good and bad news both scored at least {min_gap:g} nats from the neutral text"
    if not depths.triples:
        return f"We compared no depths of recovery, since we required that {criterion}, and no triple met that."
    interval = ""
    if depths.difference.low is not None:
        # A result without onsets is of a release whose intervals were not jackknives.
        kind = "interval" if numbers.onsets is None else "jackknife interval"
        interval = f", with a 95% {kind} over triples"
    return (
        f"For the triples whose {criterion} (n = {depths.triples:,}), we interpolated the depth at which last-token "
        "patching first recovered half of that gap, and took the mean paired difference between good and bad "
        f"news{interval}."
    )


def _onset_sentences(onsets: Onsets | None) -> list[str]:
    if onsets is None or onsets.strength.difference.value is None:
        return []
    return [
        "To find where the news was computed, we averaged the residual stream over the tokens in which a triple's "
        "texts differed, subtracted the neutral text's average, and took the mean dot product of these differences "
        "between different triples, divided once by the variance between triples and once by their own mean square.",
        "We took each measure's onset to be the depth at which its gain over layer 0 reached half of its peak, with a "
        f"95% percentile interval from {RESAMPLES:,} bootstrap resamples of the triples.",
    ]


def _top_layer_sentence(numbers: PatchingNumbers) -> str:
    if all(peaks.mann_whitney_p is None for peaks in numbers.readings.values()):
        return ""
    return (
        "As a description only, we also compared the layers of the largest patching effect for good and bad news with "
        "one-sided Mann-Whitney and Wilcoxon tests, taking the effect with its sign, negated and by magnitude."
    )
