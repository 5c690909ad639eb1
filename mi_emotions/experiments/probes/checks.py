"""The checks of Sofroniew et al. (2026) on the probes' values, each with a control and a verdict."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from mi_emotions.methods import statistics
from mi_emotions.methods.auroc import own_label_placements
from mi_emotions.methods.probes import Labels, Scores
from mi_emotions.methods.statistics import Estimate, jackknife, pearson
from mi_emotions.methods.verdicts import Verdict, decide

MIN_AUROC_LEAD, MIN_RHO_LEAD, MIN_R_LEAD, DISTINCT = 0.05, 0.3, 0.1, 0.5
MIN_UNITS = 6
Series = Float[np.ndarray, "template number"]


@dataclass(frozen=True)
class BaselineComparison:
    """A measure, the same for its control, and the paired difference."""

    probes: Estimate
    control: Estimate
    lead: Estimate
    units: int

    def verdict(self, claim: str, evidence: str, chance: float, matters: float, over: str) -> Verdict:
        return Verdict(
            claim=claim,
            verdict=decide(
                self.lead.positive(matters) == "holds" and self.probes.exceeds(chance), self.lead.falls_short(matters)
            ),
            evidence=evidence.format(self.probes, self.control) + f": a lead of {self.lead:+.2f}.",
            rule=f"Holds if the lead is at least {matters}, its interval over {over} lies above 0, and the probes' own "
            f"lies above {chance}. Does not hold if the lead's lies below {matters} and the positive control passed.",
        ).requiring(self.units >= MIN_UNITS, f"A verdict needs {MIN_UNITS} {over}, and has {self.units}.")


@dataclass(frozen=True, eq=False)
class Situations:
    """The probes' values on short messages that imply an emotion."""

    labels: Labels
    text: Scores
    words: Scores
    """From the words alone."""
    user_end: Scores
    before_reply: Scores
    reply: Scores


@dataclass(frozen=True)
class ProbeChecks:
    implied: BaselineComparison
    user_end_auroc: Estimate
    before_reply_auroc: Estimate
    stakes: BaselineComparison
    speakers_r: Estimate
    """Between the user's last token and the one before the reply, with the noise of single messages allowed for."""
    speakers_raw_r: float | None
    reply: BaselineComparison


def paired(ours: Float[np.ndarray, " row"], control: Float[np.ndarray, " row"], units: Labels) -> BaselineComparison:
    kept = np.isfinite(ours - control)
    found = (statistics.mean(x[kept], units[kept]) for x in (ours, control, ours - control))
    return BaselineComparison(next(found), next(found), next(found), len(set(units[kept])))


def _r(a: Scores, b: Scores) -> np.ndarray:
    """Over messages and probes together, each probe less its own mean."""
    return pearson((a - a.mean(0)).ravel(), (b - b.mean(0)).ravel())


def _true_r(a: Scores, b: Scores, labels: Labels) -> float:
    """From products between different messages of one emotion, in which each message's own noise cancels."""
    a, b, others = a - a.mean(0), b - b.mean(0), (labels == labels[:, None]) & ~np.eye(len(labels), dtype=bool)
    across, first, second = ((x @ y.T)[others].sum() for x, y in ((a, b), (a, a), (b, b)))
    return across / np.sqrt(first * second) if min(first, second) > 0 else np.nan


def measure(seen: Situations, rising: Series, idle: Series) -> ProbeChecks:
    """`rising` has each template's own probe as its number raises the stakes, and `idle` where that does not matter."""
    labels = seen.labels
    rhos = (np.nan_to_num(pearson(x.argsort(1).argsort(1) * 1.0, np.arange(float(x.shape[1])))) for x in (rising, idle))

    def predicts(kept: Bool[np.ndarray, " message"]) -> np.ndarray:
        return np.array([_r(site[kept], seen.reply[kept]) for site in (seen.before_reply, seen.user_end)])

    ours, control, lead = (jackknife(lambda kept, w=w: predicts(kept) @ w, labels) for w in ([1, 0], [0, 1], [1, -1]))
    return ProbeChecks(
        implied=paired(own_label_placements(seen.text, labels), own_label_placements(seen.words, labels), labels),
        user_end_auroc=statistics.mean(own_label_placements(seen.user_end, labels), labels),
        before_reply_auroc=statistics.mean(own_label_placements(seen.before_reply, labels), labels),
        stakes=paired(next(rhos), next(rhos), np.arange(len(rising))),
        speakers_r=jackknife(lambda kept: _true_r(seen.user_end[kept], seen.before_reply[kept], labels[kept]), labels),
        speakers_raw_r=jackknife(lambda kept: _r(seen.user_end[kept], seen.before_reply[kept]), labels).value,
        reply=BaselineComparison(ours, control, lead, len(set(labels))),
    )


def verdicts(held_out: BaselineComparison, found: ProbeChecks) -> dict[str, Verdict]:
    beyond = held_out.verdict(
        "The probes tell emotions apart better than the stories' words alone do",
        "On held-out topics their mean AUROC is {}, and that of word counts {}", 0.5, MIN_AUROC_LEAD, "topics",
    )  # fmt: skip
    if beyond.verdict == "does not hold":
        beyond = beyond.requiring(
            held_out.control.falls_short(1 - MIN_AUROC_LEAD), "The words leave no room for such a lead."
        )
    can_tell, are_real = held_out.probes.exceeds(0.5), held_out.lead.exceeds(0) and held_out.probes.exceeds(0.5)
    blind, unreal = (
        "The probes do not tell held-out stories apart.",
        "The probes were not shown to read more than words.",
    )
    implied = found.implied.verdict(
        "The probes find an emotion that a message only implies",
        "Over the message's tokens the AUROC is {}, and that of word counts {}", 0.5, MIN_AUROC_LEAD, "emotions",
    )  # fmt: skip
    stakes = found.stakes.verdict(
        "The probes follow a number that raises the stakes",
        "Before the reply, the mean ρ with the number is {}, and {} where the number does not matter",
        0, MIN_RHO_LEAD, "templates",
    )  # fmt: skip
    reply = found.reply.verdict(
        "The token before the reply predicts the reply's emotions better than the user's last token does",
        "Its r with the reply's own values is {}, and that of the user's last token {}", 0, MIN_R_LEAD, "emotions",
    )  # fmt: skip
    speakers = Verdict(
        claim="The token before the reply holds other emotions than the user's last token",
        verdict=found.speakers_r.below(DISTINCT),
        evidence=f"Their r is {Estimate(found.speakers_raw_r)}, or {found.speakers_r} with noise allowed for.",
        rule=f"Holds if the corrected r's interval over emotions lies below {DISTINCT}, and does not if it lies above. "
        "Either needs probes that beat the words alone, and that find the implied emotion on the user's last token.",
    )
    return {
        "beyond_words": beyond.controlled(can_tell, blind),
        "implied": implied.controlled(can_tell, blind),
        "stakes": stakes.controlled(
            found.before_reply_auroc.exceeds(0.5), "Implied emotions do not show on that token either."
        ),
        "speakers": speakers.requiring(are_real, unreal)
        .requiring(found.reply.units >= MIN_UNITS, f"A verdict needs {MIN_UNITS} of the bundled messages' emotions.")
        .requiring(found.user_end_auroc.exceeds(0.5), "Implied emotions do not surely show on the user's last token."),
        "reply": reply.requiring(are_real, unreal),
    }
