"""Figures from "Negative Before Positive", to stand beside those measured on the same models."""

from dataclasses import dataclass

from mi_emotions.models.aliases import ALIASES

NOTE = "published, on other prompts"


@dataclass(frozen=True)
class Published:
    """Pairs are good news, then bad."""

    mean_gap: tuple[float, float]
    sign_accuracy: tuple[float, float]
    flip_rate: float
    gaps_by_set: tuple[tuple[float, float, float], tuple[float, float, float]]
    agreement: tuple[tuple[float, float, float], tuple[float, float, float]]
    mann_whitney: tuple[int, float]
    magnitude_rho: tuple[float, float]
    domain_p: dict[str, float]
    steering: tuple[float, float, float]
    """Shares shifted at α = +10 and −10, and the mean Δ at +10."""


PUBLISHED = {
    ALIASES["llama-3.2-1b"]: Published(
        (2.66, -3.39), (0.79, 0.88), 0.69, ((2.74, 2.41, 3.01), (-3.49, -5.15, -5.63)),
        ((0.647, 0.744, 0.867), (0.503, 0.693, 0.791)), (7808, 1.84e-12), (0.144, -0.646),
        {"academia": 7.9e-6, "career": 3.2e-2, "personal": 1.9e-7}, (1.00, 0.70, 4.43),
    ),
    ALIASES["qwen2.5-1.5b"]: Published(
        (4.79, -3.97), (0.92, 0.86), 0.80, ((4.82, 3.11, 4.98), (-3.96, -9.15, -7.68)),
        ((0.472, 0.690, 0.768), (0.631, 0.585, 0.840)), (8071, 2.58e-14), (0.372, -0.488),
        {"academia": 6.3e-5, "career": 1.7e-3, "personal": 3.7e-8}, (1.00, 0.82, 3.07),
    ),
    ALIASES["qwen2.5-3b"]: Published(
        (6.27, -9.45), (0.89, 0.95), 0.85, ((6.95, 6.25, 8.06), (-9.16, -20.19, -15.20)),
        ((0.673, 0.709, 0.873), (0.746, 0.622, 0.806)), (7501, 4.62e-10), (0.112, -0.676),
        {"academia": 9.7e-5, "career": 6.9e-2, "personal": 6.5e-8}, (0.92, 0.84, 1.13),
    ),
}  # fmt: skip
