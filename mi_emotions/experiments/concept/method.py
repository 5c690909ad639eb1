"""What the concept experiment did, in sentences for a paper."""

from mi_emotions.experiments.concept.result import READOUTS, Concept
from mi_emotions.methods.ridge_search import N_FOLDS, PENALTY


def method(result: Concept) -> str:
    """Return what was done, in sentences for a paper."""
    numbers = result.numbers
    grade = numbers.grade
    labels = "one of two labels" if numbers.ends else "a rating"
    layers = "every layer" if len(result.layers) > 1 else f"layer {numbers.layer}"
    difference = (
        "the difference between the two labels' token means"
        if numbers.ends
        else "the slope of the token mean on the rating, over two standard deviations of the rating"
    )
    sentences = [
        f"We took {grade.rows:,} texts in {grade.groups:,} groups, each with {labels} for “{result.name}”.",
        f"At {layers} we read the residual stream in two ways: as the mean over the text's tokens, and at the last "
        f"token of an answer to “{numbers.question}” that began with “{numbers.cue}”.",
        f"We fitted ridge regressions to the standardised activations, with a penalty of {PENALTY:g} times the model's "
        f"width, and graded them by nested {N_FOLDS}-fold cross-validation over groups, in which the inner folds chose "
        "the layer and the readout.",
        f"The controls were {result.record.settings['concept']['shuffles']} shuffles of the labels, between and within "
        "groups, put through the same search, and the best mixture of four baselines: ridge regressions on the TF-IDF "
        "of words and of character 1- to 3-grams, a regression tree on length, and boosted trees on words and length.",
    ]
    if grade.rivals:
        sentences.append(
            f"We compared the reader with both readouts' projections on {' and '.join(grade.rivals.names)}, and "
            "measured its partial correlation with the labels given those."
        )
    sentences += [
        "Intervals are 95% jackknife intervals over groups.",
        f"The final reader was fitted to all texts at layer {numbers.layer}, from {READOUTS[numbers.readout]}.",
        f"The steering direction is {difference}, at layer {numbers.token_layer}.",
    ]
    return " ".join(sentences)
