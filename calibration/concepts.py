"""A concept's verdicts on planted texts and activations, and a scan's false alarms on planted scores."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from calibration.worlds import Draw, World
from mi_emotions.methods import concepts
from mi_emotions.methods.false_alarms import Baseline
from mi_emotions.methods.ridge_search import Candidate, Search, deal_folds, with_shuffles
from mi_emotions.methods.word_counts import held_out_surface_scores

D_MODEL = 24
DEPTHS = (0.2, 1.0, 0.7, 0.4)
"""How strongly each layer holds whatever the activations hold."""
WORDS = np.array([f"w{number}" for number in range(200)])


def planted(seed, label, groups=150, size=2, held=3.0, noise=0.4, rival_noise=0.3, rated=False):
    """Draw texts that each have a `concept`, a `valence`, a `length`, a marker `word` and a `writer`'s own style.

    The activations hold all of those, and the concept as strongly as `held`. The label is the sum of the traits that
    `label` names, with its weight for each. The rival direction reads valence with its own noise.
    """
    random = np.random.default_rng(seed)
    group = np.repeat(range(groups), size)
    n_rows = len(group)
    lengths = random.integers(4, 40, n_rows)
    has_word = random.random(n_rows) < 0.5
    traits = {
        "concept": random.normal(size=n_rows),
        "valence": random.normal(size=n_rows),
        "length": np.where(abs(lengths - 22) < 9, 1.0, -1.0),
        "word": np.where(has_word, 1.0, -1.0),
        "writer": random.normal(size=groups)[group],
    }
    labels = sum(weight * traits[name] for name, weight in label.items()) + noise * random.normal(size=n_rows)
    if not rated:
        labels = (labels > 0).astype(float)

    markers = np.where(has_word, "marker", "")
    texts = [" ".join([*random.choice(WORDS, length), marker]) for length, marker in zip(lengths, markers, strict=True)]
    read = np.stack([held * traits["concept"], *(3 * traits[name] for name in ("valence", "length", "word"))], axis=1)
    signal = read @ random.normal(size=(4, D_MODEL)) / D_MODEL**0.5 * 2 + random.normal(size=(groups, D_MODEL))[group]
    activations = [depth * signal + random.normal(size=signal.shape) for depth in DEPTHS]

    search = Search.run(
        lambda candidate: torch.tensor(activations[candidate.layer], dtype=torch.float32),
        [Candidate("mean", layer) for layer in range(len(DEPTHS))],
        with_shuffles(labels, group, 99, seed),
        deal_folds(group, seed),
    )
    projection = traits["valence"] + rival_noise * random.normal(size=n_rows)
    rivals = concepts.compare_rivals(["valence"], projection[:, None], search, group)
    grade = concepts.grade_concept(search, group, held_out_surface_scores(texts, labels, search.folds), rivals)
    return Draw(concepts.verdicts("planted", grade))


def scanned(seed, baseline=40, longer=1, tail="normal", between=0.3, planted=0.0):
    """Flag one new conversation, whose `longer` times as many turns have one that is raised by `planted`.

    Scores have a `tail` of this kind, and conversations differ in their level by `between`.
    """
    random = np.random.default_rng(seed)
    draw = {"normal": random.standard_normal, "heavy": partial(random.standard_t, 4)}[tail]
    turns = random.integers(2, 11, baseline + 1)
    turns[-1] = max(round(turns[-1] * longer), 1)
    scores = [draw(count) + random.normal(0, between) for count in turns]
    scores[-1][0] += planted
    highest = np.array([one.max() for one in scores])
    (is_flagged,) = Baseline(highest[:-1], turns[:-1], 0.05).flags(highest[-1:], turns[-1:])
    return Draw({"flagged": SimpleNamespace(verdict="holds" if is_flagged else "inconclusive")})


def concept_world(about, label, true="", false="", weak="", **options):
    return World("concept", about, partial(planted, label=label, **options), true, false, weak)


BOTH = "readable distinct"
scan_world = partial(World, "scan", count=4000)
WORLDS = [
    concept_world("two labels of a concept", {"concept": 1}, true=BOTH),
    concept_world("ratings of a concept that leans on valence", {"concept": 1, "valence": 0.4}, true=BOTH, rated=True),
    concept_world("a concept in 20 pairs of texts", {"concept": 1}, weak=BOTH, groups=20),
    concept_world("a faint concept", {"concept": 1}, weak=BOTH, held=0.6),
    concept_world("a concept that is mostly valence", {"concept": 0.6, "valence": 1}, true="readable", weak="distinct"),
    concept_world("the label is noise", {}, false=BOTH),
    concept_world("the label is noise, in 20 pairs of texts", {}, false=BOTH, groups=20),
    concept_world("the label is only a word", {"word": 1}, false="readable", noise=0.8),
    concept_world("the label is only a word, in 20 pairs of texts", {"word": 1}, false="readable", groups=20),
    concept_world("the label is only a middling length", {"length": 1}, false="readable", noise=0.8),
    concept_world("the label is only a word and a length", {"word": 1, "length": 1}, false="readable", rated=True),
    concept_world("the label is only its writer's", {"writer": 1}, false=BOTH, groups=20, size=15, noise=0),
    concept_world("the label is only valence", {"valence": 1}, true="readable", false="distinct"),
    concept_world("only valence, which the rival reads noisily", {"valence": 1}, false="distinct", rival_noise=0.9),
    scan_world("a planted turn", partial(scanned, planted=5), true="flagged"),
    scan_world("conversations like the baseline's", scanned, false="flagged"),
    scan_world("the smallest baseline", partial(scanned, baseline=19), false="flagged"),
    scan_world("conversations that differ widely", partial(scanned, between=2), false="flagged"),
    scan_world("conversations a third as long", partial(scanned, longer=1 / 3), false="flagged"),
    scan_world("conversations ten times as long", partial(scanned, longer=10), false="flagged"),
    scan_world("five times as long, with heavy tails", partial(scanned, longer=5, tail="heavy"), false="flagged"),
]
