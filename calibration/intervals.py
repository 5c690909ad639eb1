"""Each general kind of interval, at the sizes at which the experiments use it."""

import numpy as np
from scipy import stats

from calibration.worlds import Draw, World
from mi_emotions.methods import statistics


def intervals(seed):
    random = np.random.default_rng(seed)

    def correlation(count, rho, ranks=False):
        x, y = random.multivariate_normal([0, 0], [[1, rho], [rho, 1]], count).T
        return statistics.correlation(x, y, ranks=ranks), 6 / np.pi * np.arcsin(rho / 2) if ranks else rho

    def accuracy(topics):
        units = np.repeat(range(topics), 12)
        hits = random.normal(0, 0.4, topics)[units] + random.normal(0, 0.84**0.5, len(units)) < stats.norm.ppf(0.7)
        return statistics.share(hits, units), 0.7

    def following(prompts):
        """Seven strengths for each prompt, whose stories share a level."""
        strengths, units = np.tile(np.arange(-3.0, 4), prompts), np.repeat(range(prompts), 7)
        scores = 0.4 * strengths + random.normal(0, 0.7, prompts)[units] + random.normal(0, 0.7, len(units))
        return strengths, scores, units

    return Draw(
        intervals={
            "A mean, over 108 skewed triples": (statistics.mean(random.exponential(size=108)), 1),
            "A share, over 108 triples": (statistics.share(random.random(108) < 0.9), 0.9),
            "Accuracy, over 6 topics": accuracy(6),
            "Accuracy, over 3 topics": accuracy(3),
            "Pearson's r, over 12 emotions": correlation(12, 0.8),
            "Spearman's ρ, over 108 triples": correlation(108, 0.6, ranks=True),
            "Spearman's ρ with strength, over 24 prompts": (
                statistics.correlation(*following(24), ranks=True),
                stats.spearmanr(*following(10_000)[:2]).statistic,
            ),
        }
    )


WORLDS = [World("intervals", "known populations", intervals, count=1000)]
