"""The rules by which patching's claims hold or do not."""

from mi_emotions.methods import statistics
from mi_emotions.methods.depth import EARLY, MIN_LEAD, MIN_TRIPLES, TOO_FEW, Depths
from mi_emotions.methods.onset import Onsets
from mi_emotions.methods.verdicts import Verdict, agreed

_, EARLY_LIMIT = EARLY
"""The greatest share of depth that counts as early."""

LEAD_CLAIM = f"at least {MIN_LEAD:.0%} of depth before good news"
EARLY_CLAIM = f"within the first {EARLY_LIMIT:.0%} of depth"
LEAD_RULE = f"Holds if the interval of good less bad lies above {MIN_LEAD:.0%}, and does not if it lies below."
EARLY_RULE = f"Holds if bad news's interval lies below {EARLY_LIMIT:.0%}, and does not if it lies above."
TRIPLES_RULE = f"It needs {MIN_TRIPLES} different triples, on which the model tracks valence."
ONSET_RULE = (
    "On the layer at which a pole's gain over the embeddings, on the tokens that differ, reaches half of its "
    f"peak. The gain must be beyond chance, and its two measures must agree. {TRIPLES_RULE}"
)
ARRIVAL_RULE = f"On the layer at which patching the last token recovers half of the gap. {TRIPLES_RULE}"
NO_GAIN = "No layer surely carries {news} better than the embeddings do, so there is no onset to place."


def verdicts(onsets: Onsets, by_set: dict[str, Depths], tracks_p: float) -> dict[str, Verdict]:
    """Judge whether bad news comes earlier than good news, and whether it comes early.

    Each is asked of the `onsets` on the content tokens, and of the arrival at the last token, on the first anchor set
    of `by_set`. All four need enough triples, and a model that the flip test showed to track valence (`tracks_p`).
    """
    depths = next(iter(by_set.values()))
    not_tracking = f"The model was not shown to track valence on these triples ({statistics.show_p(tracks_p)})."

    def with_requirements(verdict: Verdict, n_triples: int) -> Verdict:
        verdict = verdict.requiring(n_triples >= MIN_TRIPLES, TOO_FEW)
        return verdict.requiring(tracks_p <= statistics.ALPHA, not_tracking)

    return {
        "content_earlier": with_requirements(_computed_earlier(onsets), onsets.triples),
        "content_early": with_requirements(_computed_early(onsets), onsets.triples),
        "earlier": with_requirements(_arrives_earlier(depths, by_set), depths.triples),
        "early": with_requirements(_arrives_early(depths), depths.triples),
    }


def _computed_earlier(onsets: Onsets) -> Verdict:
    """Judge whether bad news has its onset before good news. Both must have an onset, and both measures must agree."""
    strength = onsets.strength
    share = onsets.share
    verdict = Verdict(
        claim=f"On the content tokens, bad news is computed {LEAD_CLAIM}",
        verdict=agreed(strength.difference.above(MIN_LEAD), share.difference.above(MIN_LEAD)),
        evidence=f"Over {onsets.triples} triples, bad news leads by {strength.difference:+.0%} of depth in "
        f"strength, and by {share.difference:+.0%} in the share that triples have in common.",
        rule=f"{ONSET_RULE} {LEAD_RULE}",
    )
    good_is_computed, bad_is_computed = onsets.computed
    lacking = "good news" if bad_is_computed else "bad news"
    return verdict.requiring(good_is_computed and bad_is_computed, NO_GAIN.format(news=lacking))


def _computed_early(onsets: Onsets) -> Verdict:
    """Judge whether bad news has an early onset. It must have an onset, and both measures must agree."""
    strength = onsets.strength
    share = onsets.share
    verdict = Verdict(
        claim=f"On the content tokens, bad news is computed {EARLY_CLAIM}",
        verdict=agreed(strength.bad.below(EARLY_LIMIT), share.bad.below(EARLY_LIMIT)),
        evidence=f"Its onset is at {strength.bad:.0%} of depth in strength and {share.bad:.0%} in share; good "
        f"news's is at {strength.good:.0%} and {share.good:.0%}.",
        rule=f"{ONSET_RULE} {EARLY_RULE}",
    )
    _, bad_is_computed = onsets.computed
    return verdict.requiring(bad_is_computed, NO_GAIN.format(news="bad news"))


def _arrives_earlier(depths: Depths, by_set: dict[str, Depths]) -> Verdict:
    """Judge whether bad news reaches the last token before good news, and name any anchor set that disagrees."""
    evidence = (
        f"Half of the gap is recovered at {depths.good:.1%} of depth for good news and {depths.bad:.1%} for bad; the "
        f"paired difference is {depths.difference:+.1%} over {depths.triples} triples."
    )
    disagreeing = [f"{name} ({other.earlier})" for name, other in by_set.items() if other.earlier != depths.earlier]
    if disagreeing:
        evidence += f" Other anchor sets disagree: {', '.join(disagreeing)}."
    return Verdict(
        claim=f"Bad news reaches the last token {LEAD_CLAIM}",
        verdict=depths.earlier,
        evidence=evidence,
        rule=f"{ARRIVAL_RULE} {LEAD_RULE}",
    )


def _arrives_early(depths: Depths) -> Verdict:
    """Judge whether bad news reaches the last token early."""
    return Verdict(
        claim=f"Bad news reaches the last token {EARLY_CLAIM}",
        verdict=depths.early,
        evidence=f"Half of its gap is recovered at {depths.bad:.1%} of depth.",
        rule=f"{ARRIVAL_RULE} {EARLY_RULE}",
    )
