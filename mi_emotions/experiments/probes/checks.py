"""The checks of Sofroniew et al. (2026) on the probes' values, each with a control and a verdict."""

from dataclasses import dataclass

import numpy as np
import scipy
from jaxtyping import Bool, Float

from mi_emotions.methods import statistics
from mi_emotions.methods.auroc import own_label_placements
from mi_emotions.methods.probes import Labels, Scores
from mi_emotions.methods.statistics import Estimate, jackknife, pearson
from mi_emotions.methods.verdicts import Verdict, decide

# The smallest lead over a control that counts: in AUROC, in Spearman's ρ and in Pearson's r.
MIN_AUROC_LEAD = 0.05
MIN_RHO_LEAD = 0.3
MIN_R_LEAD = 0.1
DISTINCT = 0.5
"""Two tokens hold different emotions if the correlation of their probe values lies below this."""
CHANCE_AUROC = 0.5
MIN_UNITS = 6
"""A verdict needs this many independent units: topics, emotions or templates."""

StakesValues = Float[np.ndarray, "template number"]
"""The value of each template's own probe, as the number in the template rises."""


@dataclass(frozen=True)
class BaselineComparison:
    """A measure of the probes, the same measure of their control, and the paired difference."""

    probes: Estimate
    control: Estimate
    lead: Estimate
    units: int
    """The number of topics, emotions or templates over which the intervals are taken."""

    def verdict(self, claim: str, evidence: str, chance: float, matters: float, over: str) -> Verdict:
        """Decide whether the probes beat both their control and chance.

        Args:
            claim: What it would mean if they did.
            evidence: The beginning of a sentence, with a `{}` for the probes' measure and one for the control's.
            chance: The value of the measure by chance.
            matters: The smallest lead that counts.
            over: What the units are, in the plural.
        """
        holds = self.lead.positive(matters) == "holds" and self.probes.is_surely_above(chance)
        verdict = Verdict(
            claim=claim,
            verdict=decide(holds, self.lead.is_surely_below(matters)),
            evidence=evidence.format(self.probes, self.control) + f": a lead of {self.lead:+.2f}.",
            rule=f"Holds if the lead is at least {matters}, its interval over {over} lies above 0, and the probes' own "
            f"lies above {chance}. Does not hold if the lead's lies below {matters} and the positive control passed.",
        )
        return verdict.requiring(self.units >= MIN_UNITS, f"A verdict needs {MIN_UNITS} {over}, and has {self.units}.")


@dataclass(frozen=True, eq=False)
class Situations:
    """The probes' values on short messages that imply an emotion."""

    labels: Labels
    """The emotion that each message implies."""
    text: Scores
    """The values over the message's tokens."""
    words: Scores
    """The control's scores, which come from the message's words alone."""
    user_end: Scores
    """The values on the user's last token."""
    before_reply: Scores
    """The values on the token before the reply."""
    reply: Scores
    """The values over the tokens of the model's own reply."""


@dataclass(frozen=True)
class ProbeChecks:
    """What the checks measured on the bundled messages."""

    implied: BaselineComparison
    """The AUROC for the implied emotion over a message's tokens, against that of word counts."""
    user_end_auroc: Estimate
    before_reply_auroc: Estimate
    stakes: BaselineComparison
    """A probe's ρ with a number that raises the stakes, against its ρ with one that does not."""
    speakers_r: Estimate
    """The r between the user's last token and the one before the reply, with single messages' noise allowed for."""
    speakers_raw_r: float | None
    """The same r without that correction."""
    reply: BaselineComparison
    """The r of the token before the reply with the reply, against that of the user's last token."""


def paired(ours: Float[np.ndarray, " row"], control: Float[np.ndarray, " row"], units: Labels) -> BaselineComparison:
    """Compare a measure with its control on the rows where both are finite. Rows of one unit count as one."""
    lead = ours - control
    kept = np.isfinite(lead)
    return BaselineComparison(
        probes=statistics.mean(ours[kept], units[kept]),
        control=statistics.mean(control[kept], units[kept]),
        lead=statistics.mean(lead[kept], units[kept]),
        units=len(set(units[kept])),
    )


def measure(seen: Situations, rising: StakesValues, idle: StakesValues) -> ProbeChecks:
    """Compute every check from the probes' values, with intervals over emotions or templates.

    `rising` has each template's own probe as its number raises the stakes, and `idle` where the number does not matter.
    """
    labels = seen.labels

    def corrected_speakers_r(kept: Bool[np.ndarray, " message"]) -> float:
        return _corrected_r(seen.user_end[kept], seen.before_reply[kept], labels[kept])

    def raw_speakers_r(kept: Bool[np.ndarray, " message"]) -> np.ndarray:
        return _raw_r(seen.user_end[kept], seen.before_reply[kept])

    return ProbeChecks(
        implied=paired(own_label_placements(seen.text, labels), own_label_placements(seen.words, labels), labels),
        user_end_auroc=statistics.mean(own_label_placements(seen.user_end, labels), labels),
        before_reply_auroc=statistics.mean(own_label_placements(seen.before_reply, labels), labels),
        stakes=paired(_rho_with_number(rising), _rho_with_number(idle), np.arange(len(rising))),
        speakers_r=jackknife(corrected_speakers_r, labels),
        speakers_raw_r=jackknife(raw_speakers_r, labels).value,
        reply=_reply_prediction(seen),
    )


def _raw_r(first: Scores, second: Scores) -> np.ndarray:
    """Return Pearson's r over messages and probes together, after each probe's own mean is taken away."""
    return pearson((first - first.mean(0)).ravel(), (second - second.mean(0)).ravel())


def _corrected_r(first: Scores, second: Scores, labels: Labels) -> float:
    """Return r from products between different messages of one emotion, in which each message's own noise cancels."""
    first = first - first.mean(0)
    second = second - second.mean(0)
    same_emotion = labels == labels[:, None]
    pairs = same_emotion & ~np.eye(len(labels), dtype=bool)

    covariance = (first @ second.T)[pairs].sum()
    first_variance = (first @ first.T)[pairs].sum()
    second_variance = (second @ second.T)[pairs].sum()
    if min(first_variance, second_variance) > 0:
        return covariance / np.sqrt(first_variance * second_variance)
    return np.nan


def _rho_with_number(values: StakesValues) -> Float[np.ndarray, " template"]:
    """Return the rank correlation of each template's values with its rising number. Tied values share a rank."""
    ranks = scipy.stats.rankdata(values, axis=1)
    number_ranks = np.arange(values.shape[1], dtype=float)
    return np.nan_to_num(pearson(ranks, number_ranks))


def _reply_prediction(seen: Situations) -> BaselineComparison:
    """Compare how well the token before the reply and the user's last token predict the reply's own values."""

    def estimate(weights: list[int]) -> Estimate:
        """Return a weighted sum of the two tokens' correlations with the reply, and its interval over emotions."""

        def weighted_r(kept: Bool[np.ndarray, " message"]) -> np.ndarray:
            before_reply_r = _raw_r(seen.before_reply[kept], seen.reply[kept])
            user_end_r = _raw_r(seen.user_end[kept], seen.reply[kept])
            return np.array([before_reply_r, user_end_r]) @ weights

        return jackknife(weighted_r, seen.labels)

    return BaselineComparison(
        probes=estimate([1, 0]),
        control=estimate([0, 1]),
        lead=estimate([1, -1]),
        units=len(set(seen.labels)),
    )


def verdicts(held_out: BaselineComparison, found: ProbeChecks, unit: str = "topics") -> dict[str, Verdict]:
    """Return the verdict on the held-out texts and on each check. `unit` names what was held out, in the plural."""
    implied = found.implied.verdict(
        claim="The probes find an emotion that a message only implies",
        evidence="Over the message's tokens the AUROC is {}, and that of word counts {}",
        chance=CHANCE_AUROC,
        matters=MIN_AUROC_LEAD,
        over="emotions",
    )
    stakes = found.stakes.verdict(
        claim="The probes follow a number that raises the stakes",
        evidence="Before the reply, the mean ρ with the number is {}, and {} where the number does not matter",
        chance=0,
        matters=MIN_RHO_LEAD,
        over="templates",
    )
    reply = found.reply.verdict(
        claim="The token before the reply predicts the reply's emotions better than the user's last token does",
        evidence="Its r with the reply's own values is {}, and that of the user's last token {}",
        chance=0,
        matters=MIN_R_LEAD,
        over="emotions",
    )

    beat_chance = held_out.probes.is_surely_above(CHANCE_AUROC)
    blind = "The probes do not tell held-out texts apart."
    shows_before_reply = found.before_reply_auroc.is_surely_above(CHANCE_AUROC)
    return {
        "beyond_words": _beyond_words_verdict(held_out, unit).controlled(beat_chance, blind),
        "implied": implied.controlled(beat_chance, blind),
        "stakes": stakes.controlled(shows_before_reply, "Implied emotions do not show on that token either."),
        "speakers": _speakers_verdict(held_out, found),
        "reply": _requiring_more_than_words(reply, held_out),
    }


def _beyond_words_verdict(held_out: BaselineComparison, unit: str) -> Verdict:
    """Decide whether the probes beat word counts. Word counts that are near perfect refute nothing."""
    verdict = held_out.verdict(
        claim="The probes tell emotions apart better than the texts' words alone do",
        evidence=f"On held-out {unit} their mean AUROC is {{}}, and that of word counts {{}}",
        chance=CHANCE_AUROC,
        matters=MIN_AUROC_LEAD,
        over=unit,
    )
    leaves_room = held_out.control.is_surely_below(1 - MIN_AUROC_LEAD)
    return verdict.controlled(leaves_room, "The words leave no room for such a lead.")


def _speakers_verdict(held_out: BaselineComparison, found: ProbeChecks) -> Verdict:
    """Decide whether the user's last token and the token before the reply hold different emotions."""
    verdict = Verdict(
        claim="The token before the reply holds other emotions than the user's last token",
        verdict=found.speakers_r.below(DISTINCT),
        evidence=f"Their r is {Estimate(found.speakers_raw_r)}, or {found.speakers_r} with noise allowed for.",
        rule=f"Holds if the corrected r's interval over emotions lies below {DISTINCT}, and does not if it lies above. "
        "Either needs probes that beat the words alone, and that find the implied emotion on the user's last token.",
    )
    has_enough_emotions = found.reply.units >= MIN_UNITS
    shows_on_user_end = found.user_end_auroc.is_surely_above(CHANCE_AUROC)
    verdict = _requiring_more_than_words(verdict, held_out)
    verdict = verdict.requiring(has_enough_emotions, f"A verdict needs {MIN_UNITS} of the bundled messages' emotions.")
    return verdict.requiring(shows_on_user_end, "Implied emotions do not surely show on the user's last token.")


def _requiring_more_than_words(verdict: Verdict, held_out: BaselineComparison) -> Verdict:
    """Make a verdict inconclusive unless the probes beat both word counts and chance on held-out texts."""
    beat_words = held_out.lead.is_surely_above(0) and held_out.probes.is_surely_above(CHANCE_AUROC)
    return verdict.requiring(beat_words, "The probes were not shown to read more than words.")
