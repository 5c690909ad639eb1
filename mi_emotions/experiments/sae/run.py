"""Train a top-k sparse autoencoder on the stories' tokens, and grade it on topics that it never saw."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, cycle, islice, product
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd
import torch

from mi_emotions.data import builtin, inputs
from mi_emotions.data.inputs import Story
from mi_emotions.errors import InputError, blaming
from mi_emotions.experiments.keywords import SaeKeywords
from mi_emotions.experiments.sae import SAE, SaeSettings
from mi_emotions.experiments.sae.result import SaeNumbers, TrainedSae
from mi_emotions.framework.job import Job, start_job
from mi_emotions.framework.settings import middle_layer, with_keywords
from mi_emotions.framework.study import Study
from mi_emotions.identity import identity
from mi_emotions.materials.stories import get_stories, write_stories
from mi_emotions.materials.story_tokens import StoryTokens
from mi_emotions.methods.splits import topic_parts
from mi_emotions.models.chat import Prompt
from mi_emotions.models.loading import AnyModel
from mi_emotions.models.model import Model
from mi_emotions.sae import training
from mi_emotions.sae.dictionary import Dictionary
from mi_emotions.sae.quality import quality_verdict
from mi_emotions.sae.tokens import Moments, Tokens, capture_tokens, text_prompt
from mi_emotions.store import Store


@with_keywords(SaeSettings)
def train_sae(
    model: AnyModel,
    study: Study | None = None,
    *,
    store: Store | str | Path | None = None,
    **settings: Unpack[SaeKeywords],
) -> TrainedSae:
    """Train a top-k sparse autoencoder, and grade it against PCA on unseen topics.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        **settings: Any setting below, or any top-level one, such as `stories` or `seed`.

    Example:
        >>> me.train_sae(model, layer=20, k=16, extra_text="corpus.txt").sae
    """
    with start_job(SAE, model, study, store, settings) as job:
        return run(job)


def run(job: Job[SaeSettings]) -> TrainedSae:
    model, study, store, settings = job.model, job.study, job.store, job.settings
    layer, d_sae = middle_layer(settings.layer, model.n_layers), settings.width or 2 * model.d_model
    if settings.k > d_sae:
        raise InputError(f"k is {settings.k}, more than the SAE's {d_sae} latents.")
    for _ in _extra_prompts(job, set()):  # refuse a bad file before any work
        pass

    corpus = get_stories(job)
    stories = StoryTokens(model, corpus, layer, store)
    held_out = {
        story.text for story, train in zip(corpus.stories, corpus.split.mask("train"), strict=True) if not train
    }
    written = (text_prompt(model, story.text) for story in _extra_stories(model, study, store))
    extra = capture_tokens(model, chain(written, _extra_prompts(job, held_out)), layer, store, "Reading extra text")
    train_on = Tokens(stories.parts["train"].shards + extra.shards)
    moments = Moments.of(train_on)

    shared = settings.model_dump(include={"k", "rate", "epochs", "patience", "batch", "rescale_outliers"})
    recipe = training.Recipe(d_sae=d_sae, seed=study.seed, **shared)
    train = partial(training.train, train_on, stories.parts["validation"], moments, recipe, device=model.device)
    checkpoint = store.path("cache", "checkpoints", f"{identity(train)}.safetensors")
    with store.lock(checkpoint.name):
        trained = train(checkpoint)
    dictionary = Dictionary.from_weights(trained.weights, settings.k, model.id, layer)

    losses = pd.DataFrame(trained.history.numpy(), columns=["train", "validation", "dead"])
    losses.insert(0, "epoch", range(1, len(losses) + 1))
    latents = _latent_table(dictionary, train_on, moments.count)
    card = stories.grade(dictionary, moments)
    numbers = SaeNumbers(
        **dict(card),
        in_sample=corpus.split.in_sample,
        layer=layer,
        width=d_sae,
        k=settings.k,
        train_tokens=moments.count,
        dead_in_training=float(np.mean(latents["density"].to_numpy() == 0)),
        best_epoch=int(trained.history[:, 1].argmin()) + 1,
        rescaled_dimensions=trained.rescaled,
    )
    verdicts = {"quality": quality_verdict(card, corpus.split.in_sample)}
    return TrainedSae(job.record(numbers, verdicts, corpus.notes), losses, latents, dictionary)


def _extra_prompts(job: Job[SaeSettings], held_out: set[str]) -> Iterator[Prompt]:
    for row in inputs.iter_texts(job.settings.extra_text, (), job.study.columns) if job.settings.extra_text else ():
        if row.text and row.text not in held_out:
            with blaming(row.place):
                prompt = text_prompt(job.model, row.text)
            yield prompt


def _extra_stories(model: Model, study: Study, store: Store) -> list[Story]:
    """On training topics only, so that the test topics stay unseen. Naming the emotion does no harm here."""
    if not SAE.of(study).extra_stories:
        return []
    topics = [topic for topic, part in topic_parts(list(builtin.TOPICS)).items() if part == "train"]
    wanted = [
        Story(name, "", topic)
        for topic, name in islice(cycle(product(topics, study.emotion_names())), SAE.of(study).extra_stories)
    ]
    return write_stories(
        model, wanted, study.generated.model_copy(update={"reject_named": False}), study.seed + 1, store
    )


def _latent_table(dictionary: Dictionary, corpus: Tokens, count: int) -> pd.DataFrame:
    fired, peak = torch.zeros(2, dictionary.d_sae)
    for h in filter(len, corpus):
        latents = dictionary.encode(h)
        fired, peak = fired + (latents > 0).sum(0), peak.maximum(latents.amax(0))
    return pd.DataFrame({"feature": range(dictionary.d_sae), "density": (fired / count).numpy(), "peak": peak.numpy()})
