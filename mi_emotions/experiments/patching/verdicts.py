"""The rules by which patching's claims hold or do not."""

from mi_emotions.methods import statistics
from mi_emotions.methods.depth import EARLY, MIN_LEAD, MIN_TRIPLES, TOO_FEW, Depths
from mi_emotions.methods.onset import Onsets
from mi_emotions.methods.verdicts import Verdict, agreed


def verdicts(onsets: Onsets, by_set: dict[str, Depths], tracks_p: float) -> dict[str, Verdict]:
    (_, depths), *others = by_set.items()
    unlike = ", ".join(f"{name} ({other.earlier})" for name, other in others if other.earlier != depths.earlier)
    lead, early = f"at least {MIN_LEAD:.0%} of depth before good news", f"within the first {EARLY[1]:.0%} of depth"
    by_lead = f"Holds if the interval of good less bad lies above {MIN_LEAD:.0%}, and does not if it lies below."
    by_depth = f"Holds if bad news's interval lies below {EARLY[1]:.0%}, and does not if it lies above."
    needs = f"It needs {MIN_TRIPLES} different triples, on which the model tracks valence."
    onset = (
        "On the layer at which a pole's gain over the embeddings, on the tokens that differ, reaches half of its "
        f"peak. The gain must be beyond chance, and its two measures must agree. {needs}"
    )
    arrival = f"On the layer at which patching the last token recovers half of the gap. {needs}"
    (good_is_computed, bad_is_computed), strength, share = onsets.computed, onsets.strength, onsets.share
    no_gain = "No layer surely carries {} better than the embeddings do, so there is no onset to place."
    found = {
        "content_earlier": Verdict(
            claim=f"On the content tokens, bad news is computed {lead}",
            verdict=agreed(strength.difference.above(MIN_LEAD), share.difference.above(MIN_LEAD)),
            evidence=f"Over {onsets.triples} triples, bad news leads by {strength.difference:+.0%} of depth in "
            f"strength, and by {share.difference:+.0%} in the share that triples have in common.",
            rule=f"{onset} {by_lead}",
        ).requiring(
            good_is_computed and bad_is_computed, no_gain.format("good news" if bad_is_computed else "bad news")
        ),
        "content_early": Verdict(
            claim=f"On the content tokens, bad news is computed {early}",
            verdict=agreed(strength.bad.below(EARLY[1]), share.bad.below(EARLY[1])),
            evidence=f"Its onset is at {strength.bad:.0%} of depth in strength and {share.bad:.0%} in share; good "
            f"news's is at {strength.good:.0%} and {share.good:.0%}.",
            rule=f"{onset} {by_depth}",
        ).requiring(bad_is_computed, no_gain.format("bad news")),
        "earlier": Verdict(
            claim=f"Bad news reaches the last token {lead}",
            verdict=depths.earlier,
            evidence=f"Half of the gap is recovered at {depths.good:.1%} of depth for good news and "
            f"{depths.bad:.1%} for bad; the paired difference is {depths.difference:+.1%} over {depths.triples} "
            "triples." + (f" Other anchor sets disagree: {unlike}." if unlike else ""),
            rule=f"{arrival} {by_lead}",
        ),
        "early": Verdict(
            claim=f"Bad news reaches the last token {early}",
            verdict=depths.early,
            evidence=f"Half of its gap is recovered at {depths.bad:.1%} of depth.",
            rule=f"{arrival} {by_depth}",
        ),
    }
    blind = f"The model was not shown to track valence on these triples ({statistics.show_p(tracks_p)})."
    return {
        name: verdict.requiring((onsets if "content" in name else depths).triples >= MIN_TRIPLES, TOO_FEW).requiring(
            tracks_p <= statistics.ALPHA, blind
        )
        for name, verdict in found.items()
    }
