"""The publications that reports cite, and the figures of "Negative Before Positive" to stand beside our own."""

from dataclasses import dataclass

from mi_emotions.models.aliases import ALIASES

SOFRONIEW = "Sofroniew et al. (2026, “Emotion Concepts and their Function in a Large Language Model”)"
WARRINER = "Warriner, Kuperman and Brysbaert (2013, Behavior Research Methods 45)"
CIRCUMPLEX_STUDY = "the LLM-Emotions circumplex study (https://github.com/Palani-SN/LLM-Emotions)"
VENKATESH = "Venkatesh (“Negative Before Positive”, arXiv:2605.05653)"

NOTE = "published, on other prompts"


@dataclass(frozen=True)
class Published:
    """The published figures for one model. A pair is for good news and then for bad, unless it says otherwise."""

    mean_gap: tuple[float, float]
    sign_accuracy: tuple[float, float]
    flip_rate: float
    gaps_by_set: tuple[tuple[float, float, float], tuple[float, float, float]]
    """The mean gap with each set of anchor words: the default, and the two alternatives `alt1` and `alt2`."""
    agreement: tuple[tuple[float, float, float], tuple[float, float, float]]
    """The rank correlation of two sets' gaps: the default with `alt1`, the default with `alt2`, and those two."""
    mann_whitney: tuple[int, float]
    """The U and the p of the one-sided test that good news peaks at a later layer than bad news."""
    magnitude_rho: tuple[float, float]
    """The rank correlation between the size of patching's effect and the gap."""
    domain_p: dict[str, float]
    """The p of the Mann-Whitney test within each domain."""
    steering: tuple[float, float, float]
    """The shares of prompts whose score rises at α = +10 and falls at −10, and the mean Δ at +10."""


PUBLISHED = {
    ALIASES["llama-3.2-1b"]: Published(
        mean_gap=(2.66, -3.39),
        sign_accuracy=(0.79, 0.88),
        flip_rate=0.69,
        gaps_by_set=((2.74, 2.41, 3.01), (-3.49, -5.15, -5.63)),
        agreement=((0.647, 0.744, 0.867), (0.503, 0.693, 0.791)),
        mann_whitney=(7808, 1.84e-12),
        magnitude_rho=(0.144, -0.646),
        domain_p={"academia": 7.9e-6, "career": 3.2e-2, "personal": 1.9e-7},
        steering=(1.00, 0.70, 4.43),
    ),
    ALIASES["qwen2.5-1.5b"]: Published(
        mean_gap=(4.79, -3.97),
        sign_accuracy=(0.92, 0.86),
        flip_rate=0.80,
        gaps_by_set=((4.82, 3.11, 4.98), (-3.96, -9.15, -7.68)),
        agreement=((0.472, 0.690, 0.768), (0.631, 0.585, 0.840)),
        mann_whitney=(8071, 2.58e-14),
        magnitude_rho=(0.372, -0.488),
        domain_p={"academia": 6.3e-5, "career": 1.7e-3, "personal": 3.7e-8},
        steering=(1.00, 0.82, 3.07),
    ),
    ALIASES["qwen2.5-3b"]: Published(
        mean_gap=(6.27, -9.45),
        sign_accuracy=(0.89, 0.95),
        flip_rate=0.85,
        gaps_by_set=((6.95, 6.25, 8.06), (-9.16, -20.19, -15.20)),
        agreement=((0.673, 0.709, 0.873), (0.746, 0.622, 0.806)),
        mann_whitney=(7501, 4.62e-10),
        magnitude_rho=(0.112, -0.676),
        domain_p={"academia": 9.7e-5, "career": 6.9e-2, "personal": 6.5e-8},
        steering=(0.92, 0.84, 1.13),
    ),
}
