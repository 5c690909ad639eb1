"""What the scan experiment did, in sentences for a paper."""

from mi_emotions.experiments.scan.result import Scan


def method(result: Scan) -> str:
    """Return what was done, in sentences for a paper."""
    numbers = result.numbers
    layers = f"layer{'s' if len(numbers.layers) > 1 else ''} {' and '.join(map(str, numbers.layers))}"
    scored = f"{numbers.conversations:,} texts"
    if numbers.roles:
        scored = f"the {numbers.turns:,} {' and '.join(numbers.roles)} turns of {numbers.conversations:,} conversations"
    sentences = [f"We scored {scored} for “{numbers.name}” with a linear reader of the residual stream at {layers}."]
    if numbers.roles:
        sentences.append("Each turn was read after the turns before it, and a conversation took its highest score.")
    sentences.append(numbers.grade)
    baseline = numbers.baseline
    if baseline is None:
        return " ".join([*sentences, f"With no baseline, we ranked the {numbers.unit} and flagged none."])
    sentences.append(
        f"We flagged those above the conformal quantile of {baseline.conversations:,} baseline {numbers.unit}, at a "
        f"false-alarm rate of {100 * baseline.false_alarms:g}%, which gave a threshold of {baseline.threshold:.2f}."
    )
    if numbers.roles:
        sentences.append(
            f"To allow for length, it rose by {baseline.per_doubling:.2f} with each doubling of the scored turns "
            f"beyond the baseline's median of {baseline.usual_turns:g}."
        )
    return " ".join(sentences)
