"""The SAE's quality on planted losses, and its features on planted latents and on random weights."""

from functools import cache, partial

import numpy as np

import mi_emotions as me
from calibration.models import bundled_words, random_model
from calibration.worlds import COSTLY, Draw, World
from mi_emotions.data import builtin
from mi_emotions.experiments.features.run import feature_verdicts
from mi_emotions.methods.geometry import Emotions
from mi_emotions.methods.plane import Dataset
from mi_emotions.methods.splits import split_stories
from mi_emotions.sae import quality, selectivity
from mi_emotions.sae.quality import quality_verdict

D_SAE, TOP = 240, 10


def losses(seed, sae, pca, spread=0.03, dead=0.0, at_stake=100.0):
    """Six test topics of 13 stories. The share recovered varies between topics and between stories."""
    random, units = np.random.default_rng(seed), np.repeat(range(6), 13)
    stake = random.normal(at_stake, 10, len(units))
    shares = [sae, pca] + spread * (random.normal(size=(6, 2))[units] + random.normal(size=(len(units), 2)))
    planted = 300 + stake[:, None] * np.column_stack([np.zeros(len(units)), 1 - shares, np.ones(len(units))])
    errors, others = (
        np.tile([[1.0], [2], [4]], (len(units), 1, 2)),
        ("test_tokens", "l0", "firings_per_latent", "pca_components"),
    )
    card = quality.Quality(
        **quality.compare(errors, planted, units, 1), **dict.fromkeys(others, 32), dead=dead, largest_dimension_share=0
    )
    covering = {"Loss recovered, over 6 topics": (card.sae.loss_recovered, sae)} if at_stake else {}
    return Draw({"quality": quality_verdict(card, in_sample=False)}, covering)


@cache
def _stories(topics):
    stories = builtin.stories()[: 13 * topics]
    emotions = Emotions.build(list(builtin.RATINGS), {})
    dataset = Dataset(emotions, emotions.index([story.emotion for story in stories]), split_stories(stories))
    return dataset, bundled_words()([story.text for story in stories])["input_ids"]


def latents(seed, lift=0.0, words=False, fires=0.0, topics=24):
    """Each emotion has ten features whose mean is `lift` higher in its stories. With `words`, latents are instead a
    random top-k code of single words. With `fires`, one more is on in that share of its stories and in no other."""
    random, (dataset, tokens) = np.random.default_rng(seed), _stories(topics)
    means = random.gamma(4, 0.5, (len(tokens), D_SAE))
    means += lift * (np.arange(D_SAE) // TOP == dataset.labels[:, None])
    peaks = 2 * means
    if words:
        code = np.maximum(random.normal(size=(len(bundled_words()), D_SAE)) - 2, 0)
        means, peaks = (np.stack([pool(code[ids], 0) for ids in tokens]) for pool in (np.mean, np.max))
    if fires:
        own = (dataset.labels[:, None] == np.arange(12)) * (random.random((len(tokens), 12)) < fires)
        means[:, -12:] = peaks[:, -12:] = own
    beyond = selectivity.Selector(means, dataset, TOP).beyond(selectivity.word_features(tokens, D_SAE, seed))
    counted = selectivity.Count(0, beyond.words, 1)
    return Draw(feature_verdicts(counted, selectivity.exclusivity(peaks, dataset), beyond, dataset))


def random_weights(seed):
    model, stories = random_model(seed), builtin.stories()
    trained = me.train_sae(model, stories=stories, layer=1, k=8, epochs=2, seed=seed)
    return Draw(me.features(model, stories=stories, sae=trained, seed=seed).verdicts)


BOTH = "exclusive selective"
WORLDS = [
    World("sae", "a faithful SAE", partial(losses, sae=0.95, pca=0.7), true="quality"),
    World("sae", "just at the bar", partial(losses, sae=0.85, pca=0.7), false="quality"),
    World("sae", "no better than PCA", partial(losses, sae=0.95, pca=0.95), false="quality"),
    World("sae", "a third of the latents dead", partial(losses, sae=0.95, pca=0.7, dead=0.33), false="quality"),
    World("sae", "a layer that does not matter", partial(losses, sae=0.95, pca=0.7, at_stake=0), false="quality"),
    World("sae", "just over the bar", partial(losses, sae=0.86, pca=0.85, spread=0.1), weak="quality"),
    World("features", "exclusive and selective features", partial(latents, lift=4, fires=0.9), true=BOTH),
    World(
        "features",
        "selective features that fire everywhere",
        partial(latents, lift=4),
        true="selective",
        false="exclusive",
    ),
    World("features", "noise", latents, false=BOTH),
    World("features", "the words give the label away", partial(latents, words=True), false=BOTH),
    World(
        "features", "rare exclusive features, on 12 topics", partial(latents, lift=2, fires=0.5, topics=12), weak=BOTH
    ),
    World("features", "random weights", random_weights, false=BOTH, count=COSTLY),
]
