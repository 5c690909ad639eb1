"""The probes' verdicts on planted activations and values, and on random weights."""

from functools import partial

import numpy as np
import torch

import mi_emotions as me
from calibration.models import random_model
from calibration.worlds import COSTLY, Draw, World
from mi_emotions.data import builtin
from mi_emotions.experiments.probes import checks
from mi_emotions.methods.auroc import own_label_placements
from mi_emotions.methods.folds import cross_validated
from mi_emotions.methods.probes import mean_difference_scores

EMOTIONS, TOPICS, MESSAGES, TEMPLATES = 18, 12, 3, 16


def held_out_scores(x, labels, count, units):
    return cross_validated(lambda seen: mean_difference_scores(x[seen], labels[seen], count, x[~seen]), units)


def planted(
    seed, real=3.0, words=1.0, implied=2.5, lexical=0.3, stakes=1.0, size=0.0, alike=0.0, noise=1.0, follows=1.0
):
    """`real` and `words` are how well activations and word counts carry the stories' emotions, and `implied` and
    `lexical` the messages'. A number moves its probe by `stakes` where it matters, and by `size` anywhere. The token
    before the reply is `alike` to the user's last one, and the reply `follows` the first and not the second."""
    random, one_hot = np.random.default_rng(seed), np.eye(EMOTIONS)
    labels, units = np.tile(range(EMOTIONS), TOPICS), np.repeat(range(TOPICS), EMOTIONS)
    ours, theirs = (
        own_label_placements(
            held_out_scores(
                torch.from_numpy(signal * one_hot[labels] + random.normal(size=(len(labels), EMOTIONS))),
                labels,
                EMOTIONS,
                units,
            ),
            labels,
        )
        for signal in (real, words)
    )
    labels = np.repeat(range(EMOTIONS), MESSAGES)

    def noisy(signal, spread=1.0):
        return signal + spread * random.normal(size=signal.shape)

    user = 3 * one_hot[labels]
    own = alike * user + (1 - alike**2) ** 0.5 * 3 * random.normal(size=one_hot.shape)[labels] / EMOTIONS**0.5
    reply = noisy(follows * own + (1 - follows) * user, 0.5)
    seen = checks.Situations(
        labels,
        noisy(implied * one_hot[labels]),
        noisy(lexical * one_hot[labels]),
        noisy(user, noise),
        noisy(own, noise),
        reply,
    )
    rising, idle = (noisy(slope * np.tile(np.arange(5.0), (TEMPLATES, 1))) for slope in (stakes + size, size))
    found = checks.measure(seen, rising, idle)
    covering = {"The speakers' corrected r, over 18 emotions": (found.speakers_r, alike)}
    return Draw(checks.verdicts(checks.paired(ours, theirs, units), found), covering)


def random_weights(seed):
    return Draw(me.probes(random_model(seed), stories=builtin.stories()).verdicts)


ALL = "beyond_words implied stakes speakers reply"
world = partial(World, "probes")
WORLDS = [
    world("every claim is true", planted, true=ALL),
    world(
        "the words give the label away",
        partial(planted, real=2, words=2, implied=1, lexical=1),
        false="beyond_words implied",
    ),
    world("any large number moves the probe", partial(planted, stakes=0, size=0.5, alike=1), false="stakes"),
    world(
        "both speakers hold one emotion, under heavy noise",
        partial(planted, alike=1, noise=1.5),
        false="speakers reply",
    ),
    world("the reply follows the user", partial(planted, follows=0, alike=0.5), false="speakers reply"),
    world("small effects", partial(planted, real=1.3, implied=0.65, stakes=0.25, alike=0.45, follows=0.7), weak=ALL),
    world("random weights", random_weights, false=ALL, count=COSTLY),
]
