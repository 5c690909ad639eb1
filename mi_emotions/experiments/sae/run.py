"""Train a top-k sparse autoencoder on the stories' tokens, and grade it on topics that it never saw."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, cycle, islice, product

import numpy as np
import pandas as pd
import torch

from mi_emotions.data import builtin, inputs
from mi_emotions.data.inputs import Story
from mi_emotions.errors import InputError, blaming
from mi_emotions.experiments.circumplex.stories import StorySet, get_stories, write_stories
from mi_emotions.experiments.sae.numbers import SaeNumbers
from mi_emotions.experiments.sae.result import TrainedSae
from mi_emotions.experiments.sae.settings import SaeSettings
from mi_emotions.framework.job import Job
from mi_emotions.framework.settings import middle_layer
from mi_emotions.framework.study import Study
from mi_emotions.identity import identity
from mi_emotions.methods.splits import IN_SAMPLE, topic_parts
from mi_emotions.methods.verdicts import Outcome, Verdict, all_of
from mi_emotions.models.chat import Prompt
from mi_emotions.models.model import Model
from mi_emotions.sae import quality, training
from mi_emotions.sae.dictionary import Dictionary
from mi_emotions.sae.quality import Quality
from mi_emotions.sae.tokens import Moments, Tokens, capture_tokens, text_prompt
from mi_emotions.store import Store

MIN_RECOVERED = 0.85
MAX_DEAD = 0.10
FAIR_FIRINGS = 20
"""How often the average latent must fire on the test tokens before a silent one counts as dead."""


class StoryTokens:
    """The stories' tokens at one layer, by part of the split."""

    def __init__(self, model: Model, corpus: StorySet, layer: int, store: Store) -> None:
        self.model, self.corpus, self.store = model, corpus, store
        self.prompts = [text_prompt(model, story.text) for story in corpus.stories]
        self.rows = {part: np.flatnonzero(corpus.split.mask(part)) for part in ("train", "validation", "test")}
        self.parts = {
            part: capture_tokens(model, [self.prompts[at] for at in rows], layer, store, f"Reading {part} tokens")
            for part, rows in self.rows.items()
        }

    def by_story(self) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Each story's index, activations and their positions, once."""
        for part in ["train"] if self.corpus.split.in_sample else self.parts:
            for at, (h, positions) in zip(self.rows[part], self.parts[part].by_text(), strict=True):
                yield int(at), h, positions

    def grade(self, dictionary: Dictionary, moments: Moments) -> Quality:
        test = self.rows["test"]
        prompts, units = [self.prompts[at] for at in test], self.corpus.split.units[test]
        return quality.grade(self.model, dictionary, moments, prompts, self.parts["test"], units, self.store)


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
    if not study.sae.extra_stories:
        return []
    topics = [topic for topic, part in topic_parts(list(builtin.TOPICS)).items() if part == "train"]
    wanted = [
        Story(name, "", topic)
        for topic, name in islice(cycle(product(topics, study.emotion_names())), study.sae.extra_stories)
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


def quality_verdict(card: Quality, in_sample: bool, ours: bool = True) -> Verdict:
    """A silent latent may not be dead if it was trained on other text, or had few chances to fire."""
    sae, pca = card.sae, card.pca
    alive: Outcome = "holds"
    if card.dead >= MAX_DEAD:
        alive = "does not hold" if ours and card.firings_per_latent >= FAIR_FIRINGS else "inconclusive"
    outcome = all_of(sae.loss_recovered.above(MIN_RECOVERED), card.lead_over_pca.above(0), alive)
    return (
        Verdict(
            claim="The SAE is a faithful stand-in for the layer",
            verdict=outcome,
            evidence=f"{'In-sample' if in_sample else 'On unseen topics'} it recovers {sae.loss_recovered:.1%} of "
            f"next-token loss (PCA with {card.pca_components} components: {pca.loss_recovered:.1%}) and explains "
            f"{sae.explained_variance_standardised:.0%} of standardised variance; {card.dead:.1%} of latents "
            "never fire there.",
            rule=f"Holds if the interval of loss recovered lies above {MIN_RECOVERED:.0%} and above PCA's, and under "
            f"{MAX_DEAD:.0%} of latents are dead. Does not hold if any of the three clearly fails. Either needs a loss "
            "that surely rises when the layer is replaced by its mean.",
        )
        .requiring(not in_sample, IN_SAMPLE)
        .requiring(
            card.loss_at_stake.exceeds(0),
            "Replacing the layer by its mean costs no sure loss, so there is none to recover.",
        )
    )
