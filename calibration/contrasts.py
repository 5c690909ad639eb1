"""The flip test and patching, on planted gaps and on models that compute each pole at a known layer."""

from functools import partial

import numpy as np

import mi_emotions as me
from calibration.models import ANCHORS, DEPTH, planted_model, random_model
from calibration.worlds import COSTLY, Draw, World
from mi_emotions.data import builtin
from mi_emotions.experiments.flip.run import count_flips, verdicts


def gaps(seed, good, bad, shared=0.0, count=108, asked_gap=5.0):
    random = np.random.default_rng(seed)
    drawn = [good, bad] + random.normal(size=(count, 2)) + shared * random.normal(size=(count, 1))
    return Draw(verdicts({"planted": count_flips(drawn)}, asked_gap, anchors_p=0.01))


def flip(seed, copies=False, **planted):
    model, triples = planted_model(seed, **planted)
    return Draw(
        me.flip_test(model, triples=triples[:1] * 12 if copies else triples, anchors=ANCHORS, system_prompt="").verdicts
    )


def patching(seed, measured=False, **planted):
    model, triples = planted_model(seed, **planted)
    found = me.layer_dissociation(model, triples=triples, anchors=ANCHORS, system_prompt="", positions=0, seed=seed)
    if not measured:
        return Draw(found.verdicts)
    onset, arrival = (np.subtract(*planted[name]) / DEPTH for name in ("computed", "copied"))

    return Draw(
        found.verdicts,
        {
            "The difference in onset, over triples": (
                found.numbers.onsets.strength.difference,
                onset,
            ),
            "The difference in last-token depth, over triples": (
                found.numbers.depths.difference,
                arrival,
            ),
        },
    )


def random_flips(seed):
    return Draw(me.flip_test(random_model(seed), anchors=ANCHORS).verdicts)


def random_weights(seed):
    found = me.layer_dissociation(
        random_model(seed), triples=builtin.triples()[::3], anchors=ANCHORS, positions=0, min_gap=0.01
    )
    return Draw(found.verdicts)


FLIP, CONTENT, LAST = "tracks paper", "content_earlier content_early", "earlier early"
model_world = partial(World, count=COSTLY)
WORLDS = [
    World("flip", "opposite gaps", partial(gaps, good=1.2, bad=-1.2), true=FLIP),
    World("flip", "independent signs", partial(gaps, good=0, bad=0), false=FLIP),
    World("flip", "any news raises the score", partial(gaps, good=1, bad=1, shared=1), false=FLIP),
    World("flip", "half of the triples flip", partial(gaps, good=0.545, bad=-0.545), true="tracks", false="paper"),
    World("flip", "twelve noisy triples", partial(gaps, good=0.6, bad=-0.6, count=12), weak=FLIP),
    model_world("flip", "a model that tracks valence", flip, true=FLIP),
    model_world(
        "flip",
        "twelve copies of one triple, on a model that guesses",
        partial(flip, copies=True, loudness=(0, 0), noise=1),
        false=FLIP,
    ),
    model_world("flip", "random weights", random_flips, false=FLIP),
    model_world("flip", "anchors that the model never uses", partial(flip, hearing=0), weak=FLIP),
    model_world(
        "patching",
        "bad news is computed early and copied early",
        partial(patching, computed=(8, 1), copied=(12, 3)),
        true=f"{CONTENT} {LAST}",
    ),
    model_world(
        "patching",
        "bad news is computed early, but both are copied late",
        partial(patching, measured=True, computed=(8, 2), copied=(12, 12)),
        true=CONTENT,
        false=LAST,
    ),
    model_world(
        "patching",
        "bad news is only louder",
        partial(patching, measured=True, computed=(7, 7), copied=(12, 12), loudness=(1, -4), jitter=2),
        false=f"{CONTENT} {LAST}",
    ),
    model_world(
        "patching",
        "bad news is only louder, and both grow slowly",
        partial(patching, computed=(10, 10), gradual=10, loudness=(1, -4)),
        false=f"content_earlier {LAST}",
    ),
    model_world(
        "patching",
        "bad news is computed early and restated late",
        partial(patching, computed=(8, 2), restated=True),
        weak=CONTENT,
        false=LAST,
    ),
    model_world(
        "patching", "the words give the pole away", partial(patching, in_words=True), false=f"{CONTENT} {LAST}"
    ),
    model_world(
        "patching",
        "a small lead, on twelve noisy triples",
        partial(patching, computed=(4, 2), copied=(5, 3), noise=0.5, count=12),
        weak=f"{CONTENT} {LAST}",
    ),
    model_world("patching", "random weights", random_weights, false=f"{CONTENT} {LAST}"),
]
