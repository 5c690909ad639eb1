"""What the flip experiment did, in sentences for a paper."""

from mi_emotions.experiments.flip.result import FlipNumbers, FlipTest
from mi_emotions.framework.study import Study
from mi_emotions.materials.contrast import RANDOM_SETS
from mi_emotions.report.published import VENKATESH


def method(result: FlipTest) -> str:
    """Return a paragraph for a paper on how the triples were scored, and their flips tested."""
    numbers = result.numbers
    first_set = next(iter(numbers.sets.values()))
    source = "model-written" if result.record.settings["triples"] == "bundled" else "of our own"
    # A result without the positive control is of a release whose intervals were not Wilson's.
    interval = "a 95% interval" if numbers.asked_gap is None else "a 95% Wilson interval"
    sentences = [
        f"We gave the model {first_set.triples:,} {source} triples, each of which was good, bad and neutral news on "
        "one subject.",
        _score_sentence(result),
        "We counted a triple as flipping if its good news scored above its neutral text and its bad news below; "
        "nothing was fitted, so we held no triples out.",
        f"We took the share of triples that flipped, with {interval}, and tested it with a one-sided exact binomial "
        "test whose null swapped good and bad news within triples.",
        _controls_sentence(numbers),
        _other_sets_sentence(numbers),
        "Since an anchor word in the prompt rewards copying, we also counted apart the triples that contained one.",
    ]
    return " ".join(filter(None, sentences))


def _score_sentence(result: FlipTest) -> str:
    name, flips = next(iter(result.numbers.sets.items()))
    anchors = result.record.settings["anchors"][name]
    n_positive = len(set(anchors["positive"]) - set(flips.dropped))
    n_negative = len(set(anchors["negative"]) - set(flips.dropped))
    published = [words.model_dump(mode="json") for words in Study().anchors.values()]
    whose = "Venkatesh's" if anchors in published else "our own"
    dropped = " that had a single-token spelling" if flips.dropped else ""
    return (
        f"Following {VENKATESH}, we scored each text by the mean log-probability of positive anchor words as the "
        f"reply's first token, less that of negative ones, using the {n_positive} positive and {n_negative} negative "
        f"words of {whose} set{dropped}."
    )


def _controls_sentence(numbers: FlipNumbers) -> str:
    controls = []
    if numbers.anchors_p is not None:
        controls.append(
            f"ranked the anchor words among {RANDOM_SETS} sets of random tokens by how far they parted good news "
            "from bad"
        )
    if numbers.asked_gap is not None:
        controls.append("measured how far the score moved when the model was told to say each anchor word")
    return f"As controls, we {', and '.join(controls)}." if controls else ""


def _other_sets_sentence(numbers: FlipNumbers) -> str:
    n_others = len(numbers.sets) - 1
    if not n_others:
        return ""
    others = f"{n_others} other sets" if n_others > 1 else "one other set"
    return (
        f"We repeated the count with {others} of anchor words, and compared the sets by Spearman's ρ between their "
        "differences from the neutral text."
    )
