"""Activations with a planted plane, one axis or none, through `me.geometry`; and random weights."""

from functools import partial

import numpy as np

import mi_emotions as me
from calibration.models import random_model
from calibration.worlds import COSTLY, Draw, World
from mi_emotions.data import builtin

ALL = "circumplex valence arousal"
D_MODEL = 48


def _ratings(random, count, r):
    if count == len(builtin.RATINGS) and not r:
        return builtin.RATINGS
    drawn = random.multivariate_normal([0, 0], [[1, r], [r, 1]], count)
    return {f"mood{n}": tuple(5 + 4 * row / np.abs(drawn).max()) for n, row in enumerate(drawn)}


def plane(
    seed, axes=((1, 0), (0, 1)), own=0.1, noise=0.5, emotions=12, topics=24, layers=8, r=0, components=4, turn=False
):
    """Each of `axes` mixes the standardised ratings into one direction of the later half of the layers. Every emotion
    also has a vector of its `own`, and every topic and story some `noise`."""
    random = np.random.default_rng(seed)
    ratings = _ratings(random, emotions, r)
    human = np.array(list(ratings.values()))
    planted = (human - human.mean(0)) / human.std(0) @ np.reshape(axes, (-1, 2)).T
    x = own * random.normal(size=(emotions, 1, layers, D_MODEL))
    for layer in range(layers // 2, layers):
        mix = np.linalg.qr(random.normal(size=(len(axes), len(axes))))[0] if turn else np.eye(len(axes))
        x[:, 0, layer, : len(axes)] += planted @ mix
    x = x + noise * (random.normal(size=(emotions, topics, *x.shape[2:])) + random.normal(size=(topics, *x.shape[2:])))
    found = me.geometry(
        x.reshape(-1, layers, D_MODEL),
        np.repeat(list(ratings), topics).tolist(),
        ratings=ratings,
        topics=[str(n) for n in range(topics)] * emotions if topics > 1 else None,
        components=components,
        seed=seed,
    )
    return Draw(found.verdicts)


def noisy_axes(seed, rho, emotions, layers=1):
    """Four components, two of which correlate with the ratings at `rho` over the population of emotions."""
    random = np.random.default_rng(seed)
    human = random.normal(size=(emotions, 2))
    x = random.normal(size=(emotions, layers, 4))
    x[..., :2] = rho * human[:, None] + (1 - rho**2) ** 0.5 * x[..., :2]
    ratings = {f"mood{n}": tuple(5 + 4 * row / np.abs(human).max()) for n, row in enumerate(human)}
    found = me.geometry(x, list(ratings), ratings=ratings, seed=seed)
    return Draw(found.verdicts, {"An axis's r, over emotions": (found.numbers.plane.valence, rho)})


def random_weights(seed):
    found = me.circumplex(random_model(seed), stories=builtin.stories(), seed=seed).verdicts
    return Draw(found)


world = partial(World, "geometry")
VALENCE, AROUSAL, DIAGONAL = [(1, 0)], [(0, 1)], [(0.7, 0.7)]
WORLDS = [
    world("a plane", plane, true=ALL),
    world("a plane that turns from layer to layer", partial(plane, turn=True, axes=[(1.5, 0), (0, 1)]), true=ALL),
    world("a plane in two components of one layer", partial(plane, components=2, layers=1, turn=True), true=ALL),
    world(
        "a plane, one row for each of 100 emotions",
        partial(plane, emotions=100, topics=1, noise=0.2, layers=2),
        true=ALL,
    ),
    world("no axis", partial(plane, axes=[], own=0.5), false=ALL),
    world(
        "no axis in two components of one layer", partial(plane, axes=[], own=0.5, components=2, layers=1), false=ALL
    ),
    world("only noise, at 32 layers", partial(plane, axes=[], own=0, layers=32, topics=1), false=ALL),
    world("valence only", partial(plane, axes=VALENCE), true="valence", false="circumplex arousal"),
    world("arousal only", partial(plane, axes=AROUSAL), true="arousal", false="circumplex valence"),
    world(
        "valence only, in two components of one layer",
        partial(plane, axes=VALENCE, components=2, layers=1),
        true="valence",
        false="circumplex arousal",
    ),
    world(
        "valence only, with correlated ratings",
        partial(plane, axes=VALENCE, r=0.6, emotions=40, topics=1, noise=0.2),
        true="valence",
        false="circumplex arousal",
    ),
    world(
        "valence only, 100 emotions",
        partial(plane, axes=VALENCE, emotions=100, topics=1, noise=0.2, layers=2),
        true="valence",
        false="circumplex arousal",
    ),
    world("one diagonal axis", partial(plane, axes=DIAGONAL), false="circumplex"),
    world(
        "one diagonal axis, 100 emotions",
        partial(plane, axes=DIAGONAL, emotions=100, topics=1, noise=0.2, layers=2),
        false="circumplex",
    ),
    world("a plane under heavy noise", partial(plane, noise=4), weak=ALL),
    world("a plane of six emotions", partial(plane, emotions=6, own=0.3), weak=ALL),
    world("r = 0.55 over 12 emotions", partial(noisy_axes, rho=0.55, emotions=12), weak=ALL),
    world("r = 0.55 over 12 emotions and 16 layers", partial(noisy_axes, rho=0.55, emotions=12, layers=16), weak=ALL),
    world("r = 0.55 over 100 emotions", partial(noisy_axes, rho=0.55, emotions=100), weak=ALL),
    world("r = 0.3 over 100 emotions", partial(noisy_axes, rho=0.3, emotions=100), false=ALL),
    World(
        "circumplex",
        "random weights",
        random_weights,
        false="cued valence arousal study study_valence study_arousal",
        count=COSTLY,
    ),
]
