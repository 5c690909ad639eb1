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
from mi_emotions.framework.settings import study_layer_of, with_keywords
from mi_emotions.framework.study import Study
from mi_emotions.identity import identity
from mi_emotions.materials.stories import StorySet, get_stories, write_stories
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
    """Capture the tokens, train on those of the training topics and of any extra text, and grade on the test topics."""
    model = job.model
    settings = job.settings
    layer = study_layer_of(settings.layer, model.n_layers)
    d_sae = 2 * model.d_model if settings.width is None else settings.width
    if settings.k > d_sae:
        raise InputError(f"k is {settings.k}, more than the SAE's {d_sae} latents.")
    for _ in _extra_prompts(job, set()):  # refuse a bad file before any work
        pass

    corpus = get_stories(job)
    story_tokens = StoryTokens(model, corpus, layer, job.store)
    extra_tokens = _extra_tokens(job, corpus, layer)
    train_on = Tokens(story_tokens.parts["train"].shards + extra_tokens.shards)
    moments = Moments.of(train_on)

    trained = _train_or_resume(job, d_sae, train_on, story_tokens.parts["validation"], moments)
    dictionary = Dictionary.from_weights(trained.weights, settings.k, model.id, layer)

    losses = _loss_table(trained.history)
    latents = _latent_table(dictionary, train_on, moments.count)
    quality = story_tokens.grade(dictionary, moments)
    numbers = SaeNumbers(
        **dict(quality),
        in_sample=corpus.split.in_sample,
        layer=layer,
        width=d_sae,
        k=settings.k,
        train_tokens=moments.count,
        dead_in_training=float(np.mean(latents["density"].to_numpy() == 0)),
        best_epoch=trained.history.best_epoch + 1,
        rescaled_dimensions=trained.rescaled,
    )
    verdicts = {"quality": quality_verdict(quality, corpus.split.in_sample)}
    return TrainedSae(job.record(numbers, verdicts, corpus.notes), losses, latents, dictionary)


def _train_or_resume(
    job: Job[SaeSettings], d_sae: int, train_on: Tokens, validate_on: Tokens, moments: Moments
) -> training.Trained:
    """Train the SAE, with a checkpoint in the store that is named by all that the training depends on."""
    hyperparameters = job.settings.model_dump(include={"k", "rate", "epochs", "patience", "batch", "rescale_outliers"})
    recipe = training.Recipe(d_sae=d_sae, seed=job.study.seed, **hyperparameters)
    train = partial(training.train, train_on, validate_on, moments, recipe, device=job.model.device)
    checkpoint = job.store.path("cache", "checkpoints", f"{identity(train)}.safetensors")
    with job.store.lock(checkpoint.name):
        return train(checkpoint)


def _extra_tokens(job: Job[SaeSettings], corpus: StorySet, layer: int) -> Tokens:
    """Capture the tokens of the extra stories, and of any extra text that is not itself a held-out story."""
    is_training = corpus.split.mask("train")
    held_out = {
        story.text for story, is_trained_on in zip(corpus.stories, is_training, strict=True) if not is_trained_on
    }
    stories = _extra_stories(job.model, job.study, job.store)
    story_prompts = (text_prompt(job.model, story.text) for story in stories)
    prompts = chain(story_prompts, _extra_prompts(job, held_out))
    return capture_tokens(job.model, prompts, layer, job.store, "Reading extra text")


def _extra_prompts(job: Job[SaeSettings], held_out: set[str]) -> Iterator[Prompt]:
    """Yield a prompt for each text in `extra_text`, apart from those that are empty or `held_out`."""
    if not job.settings.extra_text:
        return
    for row in inputs.iter_texts(job.settings.extra_text, (), job.study.columns):
        if row.text and row.text not in held_out:
            with blaming(row.place):
                prompt = text_prompt(job.model, row.text)
            yield prompt


def _extra_stories(model: Model, study: Study, store: Store) -> list[Story]:
    """Have the model write more stories, on training topics only, so that the test topics stay unseen.

    A story that names its emotion is kept, since that does no harm here.
    """
    n_stories = SAE.of(study).extra_stories
    if not n_stories:
        return []
    topics = [topic for topic, part in topic_parts(list(builtin.TOPICS)).items() if part == "train"]
    subjects = cycle(product(topics, study.emotion_names()))
    wanted = [Story(emotion, "", topic) for topic, emotion in islice(subjects, n_stories)]
    writing_settings = study.generated.model_copy(update={"reject_named": False})
    return write_stories(model, wanted, writing_settings, study.seed + 1, store)


def _loss_table(history: training.History) -> pd.DataFrame:
    """Return a row for each epoch, counted from 1."""
    return pd.DataFrame(
        {
            "epoch": range(1, len(history) + 1),
            "train": history.training_loss.numpy(),
            "validation": history.validation_loss.numpy(),
            "dead": history.dead_share.numpy(),
        }
    )


def _latent_table(dictionary: Dictionary, tokens: Tokens, n_tokens: int) -> pd.DataFrame:
    """Return a row for each latent, with the share of the tokens on which it fires and its largest activation."""
    n_firings = torch.zeros(dictionary.d_sae)
    peaks = torch.zeros(dictionary.d_sae)
    for activations in filter(len, tokens):
        latents = dictionary.encode(activations)
        n_firings = n_firings + (latents > 0).sum(0)
        peaks = peaks.maximum(latents.amax(0))
    density = n_firings / n_tokens
    return pd.DataFrame({"feature": range(dictionary.d_sae), "density": density.numpy(), "peak": peaks.numpy()})
