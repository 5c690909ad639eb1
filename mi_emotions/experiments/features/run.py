"""Which sparse features carry the emotions? The circumplex study's nine analyses, and controls beside them."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.metrics.pairwise import cosine_similarity
from torch import Tensor

from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.circumplex.result import Circumplex
from mi_emotions.experiments.features import FEATURES, FeaturesSettings
from mi_emotions.experiments.features.result import BROWSED, Features, FeaturesNumbers
from mi_emotions.experiments.keywords import FeaturesKeywords
from mi_emotions.experiments.sae import SAE
from mi_emotions.experiments.sae.result import TrainedSae
from mi_emotions.framework.job import Job, start_job
from mi_emotions.framework.runner import Runner
from mi_emotions.framework.settings import with_keywords
from mi_emotions.framework.study import Study
from mi_emotions.materials.stories import StorySet, get_stories
from mi_emotions.materials.story_tokens import StoryTokens
from mi_emotions.methods.geometry import Emotions
from mi_emotions.methods.plane import Dataset
from mi_emotions.methods.splits import IN_SAMPLE
from mi_emotions.methods.verdicts import Verdict, decide
from mi_emotions.models.loading import AnyModel
from mi_emotions.models.logit_lens import logit_lens
from mi_emotions.models.model import Model
from mi_emotions.models.model_id import carried
from mi_emotions.sae import selectivity
from mi_emotions.sae.dictionary import Dictionary, load_sae
from mi_emotions.sae.quality import quality_verdict
from mi_emotions.sae.selectivity import BeyondWords, ByEmotion, Count, Exclusivity, Selection, Selector
from mi_emotions.sae.tokens import Moments
from mi_emotions.store import Store

PASSAGE_TOKENS = 16
"""A passage reaches this many tokens to each side of the peak."""
MIN_LEAD = 0.05
"""The smallest lead in AUROC over features of the words alone that counts."""
CHANCE_AUROC = 0.5
TYPICAL_TOKENS = 8
"""A feature's decoder direction is measured at this many tokens, since some SAEs scale each token by its norm."""
PROMOTED_TOKENS = 6
"""The logit lens lists this many tokens for each feature."""


@dataclass(frozen=True, eq=False)
class _Summary:
    """What the analyses need of each story's tokens, so that no single token's latents are kept."""

    tokens: Float[np.ndarray, " story"]
    """The number of tokens."""
    raw: Float[np.ndarray, "story d_model"]
    """The mean of the residual stream."""
    means: Float[np.ndarray, "story latent"]
    """Each latent's mean activation."""
    peaks: Float[np.ndarray, "story latent"]
    """Each latent's highest activation."""
    active: Float[np.ndarray, " story"]
    """The mean number of latents that fire on a token, or L0."""
    error: Float[np.ndarray, " story"]
    """The mean squared error of the reconstruction."""

    @classmethod
    def of(cls, stories: StoryTokens, dictionary: Dictionary) -> "_Summary":
        """Encode the stories one at a time, and stack their summaries in the order of the corpus."""
        by_story = {story: _summarise_story(residuals, dictionary) for story, residuals, _ in stories.by_story()}
        rows = [by_story[story] for story in sorted(by_story)]
        columns = {field.name: torch.stack([row[field.name] for row in rows]).numpy() for field in fields(cls)}
        return cls(**columns)

    def by_emotion(
        self,
        values: Float[np.ndarray, "story *value"],
        dataset: Dataset,
        rows: Bool[np.ndarray, " story"] | bool = True,
    ) -> Float[np.ndarray, "emotion *value"]:
        """Turn means over each story's tokens into means over each emotion's tokens, in the `rows` that are marked."""
        is_member = dataset.labels == np.arange(len(dataset.emotions.names))[:, None]
        weights = is_member * self.tokens * rows
        return (weights / weights.sum(1, keepdims=True)) @ values


def _summarise_story(residuals: Float[Tensor, "token d_model"], dictionary: Dictionary) -> dict[str, Tensor]:
    """Return one story's row of each field of `_Summary`. A story with no tokens counts as one token of zeros."""
    if not len(residuals):
        residuals = torch.zeros(1, residuals.shape[1])
    latents = dictionary.encode(residuals)
    return {
        "tokens": torch.tensor(float(len(residuals))),
        "raw": residuals.mean(0),
        "means": latents.mean(0),
        "peaks": latents.amax(0),
        "active": (latents > 0).sum(1).float().mean(),
        "error": (dictionary.reconstruct(residuals) - residuals).square().mean(),
    }


@with_keywords(FeaturesSettings)
def features(
    model: AnyModel,
    study: Study | None = None,
    *,
    store: Store | str | Path | None = None,
    sae: Any = None,
    plane: Circumplex | None = None,
    **settings: Unpack[FeaturesKeywords],
) -> Features:
    """Find each emotion's features, and test them against features of the words alone.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        sae: A `TrainedSae`, or a SAELens SAE for the model: live, a folder or `release:id`. With none, one is trained.
        plane: Gives the axes that features are compared with. With none, `circumplex` runs first.
        **settings: Any setting below, or any top-level one, such as `stories` or `seed`.

    Example:
        >>> me.features(model, sae="saes/smollm2-360m").best
    """
    options: dict[str, Any] = dict(settings)
    given = {"circumplex": plane, "sae": sae}
    if isinstance(sae, str | Path):  # a name is a setting, where an object is an argument
        options["sae"] = sae
        given["sae"] = None
    with start_job(FEATURES, model, study, store, options, given) as job:
        return run(job)


def prepare(runner: Runner) -> None:
    """Refuse another model's SAE before the long steps."""
    settings = FEATURES.of(runner.study)
    if settings.sae:
        load_sae(settings.sae, runner.model().id, carry=settings.carry)


def run(job: Job[FeaturesSettings]) -> Features:
    """Encode the stories with an SAE, pick each emotion's features, and test them against the controls."""
    dictionary, is_trained_here = _load_dictionary(job)
    plane = job.needed(CIRCUMPLEX)
    corpus = get_stories(job)
    dataset = _dataset(corpus, job.study)
    stories = StoryTokens(job.model, corpus, dictionary.layer, job.store)
    summary = _Summary.of(stories, dictionary)
    peaks = selectivity.peaks_by_emotion(summary.peaks, dataset.labels, len(dataset.emotions.names))

    selector = Selector(summary.means, dataset, job.settings.top)
    selection = selector.select(dataset.labels)
    counts = selectivity.against_shuffles(selector, summary.peaks)
    beyond_words = _against_words(selector, stories, dictionary, job.study.seed)
    exclusivity = selectivity.exclusivity(summary.peaks, dataset)

    numbers = FeaturesNumbers(
        layer=dictionary.layer,
        width=dictionary.d_sae,
        counts=counts,
        picked=selection.latents.size,
        beyond_words=beyond_words,
        exclusivity=exclusivity,
        in_sample=corpus.split.in_sample,
    )
    verdicts = feature_verdicts(counts["exclusive"], exclusivity, beyond_words, dataset)
    if not is_trained_here:
        quality = stories.grade(dictionary, Moments.of(stories.parts["train"]))
        numbers = numbers.model_copy(update={"quality": quality})
        verdicts["quality"] = quality_verdict(quality, corpus.split.in_sample, ours=False)

    return Features(
        job.record(numbers, verdicts, _notes(corpus, dictionary)),
        best=_best_table(job.model, dictionary, plane, selection, dataset.emotions, stories),
        emotions=_emotion_table(summary, peaks, dataset, dictionary, selection),
        pairs=_pair_table(summary, peaks, dataset),
        signatures=_signature_table(peaks, dataset.emotions, job.settings.top),
        latents=_latent_table(peaks, dataset.emotions),
        passages=_passage_table(job.model, dictionary, stories, summary, np.unique(selection.latents[:, :BROWSED])),
    )


def _load_dictionary(job: Job[FeaturesSettings]) -> tuple[Dictionary, bool]:
    """Return the SAE that was given, or named, or else newly trained, and whether the `sae` experiment made it."""
    model = job.model
    if "sae" in job.given:
        sae = job.given["sae"]
    elif job.settings.sae:
        sae = job.settings.sae
    else:
        sae = job.needed(SAE)
    source = sae.sae if isinstance(sae, TrainedSae) else sae
    return load_sae(source, model.id, carry=job.settings.carry), isinstance(sae, TrainedSae)


def _dataset(corpus: StorySet, study: Study) -> Dataset:
    emotions = Emotions.build(study.emotion_names(), {})
    labels = emotions.index([story.emotion for story in corpus.stories])
    return Dataset(emotions, labels, corpus.split, seed=study.seed)


def _against_words(selector: Selector, stories: StoryTokens, dictionary: Dictionary, seed: int) -> BeyondWords:
    """Compare the features that were picked with those that the same rule picks from the token ids alone."""
    token_ids = [prompt.ids[prompt.start : prompt.stop] for prompt in stories.prompts]
    return selector.beyond(selectivity.word_features(token_ids, dictionary.d_sae, seed))


def _notes(corpus: StorySet, dictionary: Dictionary) -> list[str]:
    notes = list(corpus.notes)
    if dictionary.model.carried_from:
        notes.append(carried("The SAE", dictionary.model))
    return notes


def feature_verdicts(
    exclusive_count: Count, exclusivity: Exclusivity, auroc: BeyondWords, dataset: Dataset
) -> dict[str, Verdict]:
    """Decide whether each emotion has an exclusive feature, and whether the features beat the words alone.

    `exclusive_count` counts the features that fire for one emotion only. `auroc` compares the SAE's features with
    a bag-of-words baseline. Both verdicts need held-out topics, and a refutation needs features that tell the emotions
    apart at all.
    """
    n_emotions = len(dataset.emotions.names)
    beats_chance = auroc.latents.is_surely_above(CHANCE_AUROC)
    control_clause = "and the features picked tell the emotions apart on test topics"
    verdicts = {
        "exclusive": Verdict(
            claim="Each emotion has a feature that fires for it alone",
            verdict=decide(exclusivity.repeated == n_emotions, exclusivity.ruled_out > 0),
            evidence=f"{exclusive_count.count} features fire for one emotion only "
            f"(shuffled labels: {exclusive_count.shuffled:.0f}). "
            f"{exclusivity.repeated} of {n_emotions} emotions have one that does so again on unseen topics.",
            rule="Holds if every emotion's likeliest such feature is exclusive to it on test topics too, at p < 0.05. "
            "Does not hold if some emotion has none, though it has enough stories to reveal one that fires in half of "
            f"them, {control_clause}.",
        ),
        "selective": Verdict(
            claim="Features pick out the emotions better than the stories' words alone do",
            verdict=decide(
                auroc.lead.positive(MIN_LEAD) == "holds" and beats_chance,
                auroc.lead.is_surely_below(MIN_LEAD) and auroc.best_lead.is_surely_below(MIN_LEAD),
            ),
            evidence=f"On unseen topics the features picked have a mean AUROC of {auroc.latents}, and features of the "
            f"words alone, picked the same way, {auroc.words}: a lead of {auroc.lead:+.2f}.",
            rule=f"Holds if the lead is at least {MIN_LEAD} and its interval over topics lies above 0. Does not hold "
            f"if that interval, and that of each emotion's first pick alone, lie below {MIN_LEAD}, {control_clause}.",
        ),
    }
    is_held_out = not dataset.split.in_sample
    why_no_refutation = (
        "The features do not tell these emotions apart at all, so the SAE or the stories may be at fault."
    )
    return {
        name: verdict.requiring(is_held_out, IN_SAMPLE).controlled(beats_chance, why_no_refutation)
        for name, verdict in verdicts.items()
    }


def _best_table(
    model: Model,
    dictionary: Dictionary,
    plane: Circumplex,
    selection: Selection,
    emotions: Emotions,
    stories: StoryTokens,
) -> pd.DataFrame:
    """Return a row for each emotion and picked feature, with its AUROCs and what its decoder direction does.

    That direction is described by its cosines with the story axes, and by the tokens that it promotes.
    """
    ranks = range(1, selection.latents.shape[1] + 1)
    index = pd.MultiIndex.from_product([emotions.names, ranks], names=["emotion", "rank"])
    columns = {
        "feature": selection.latents,
        "auroc": selection.auroc,
        "test_auroc": selection.test_auroc,
        "confirmed": selection.confirmed,
    }
    table = pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index).reset_index()

    _, first_story_residuals, _ = next(stories.by_story())
    steps = dictionary.steps(selection.latents.ravel().tolist(), first_story_residuals[:TYPICAL_TOKENS])
    directions = torch.nn.functional.normalize(steps, dim=-1)
    axes = plane.axes_at(dictionary.layer, "story")
    table[[f"{label}_cosine" for label in axes.labels]] = (directions @ axes.directions.T).numpy()

    promoted = logit_lens(model, directions, PROMOTED_TOKENS)
    return table.assign(promotes=[" | ".join(token.strip() for token in tokens) for tokens in promoted])


def _emotion_table(
    summary: _Summary, peaks: ByEmotion, dataset: Dataset, dictionary: Dictionary, selection: Selection
) -> pd.DataFrame:
    """Return a row for each emotion: its L0, counts of features, reconstruction error, and two projections."""
    latent_means = summary.by_emotion(summary.means, dataset)
    mean_residuals = torch.from_numpy(summary.by_emotion(summary.raw, dataset)).float()
    latents_of_means = dictionary.encode(mean_residuals)
    is_exclusive = selectivity.exclusive(peaks)
    is_shared = (peaks > 0) & ~is_exclusive
    table = pd.DataFrame(
        {
            "emotion": dataset.emotions.names,
            "l0_of_mean": (latents_of_means > 0).sum(1).numpy(),
            "l0_per_token": summary.by_emotion(summary.active, dataset),
            "exclusive": is_exclusive.sum(1),
            "shared": is_shared.sum(1),
            "confirmed": selection.confirmed.sum(1),
            "mse_train": summary.by_emotion(summary.error, dataset, dataset.rows("train")),
            "mse_test": summary.by_emotion(summary.error, dataset, dataset.rows("test")),
        }
    )
    table[["pca_1", "pca_2"]] = PCA(2, svd_solver="full").fit_transform(latent_means)
    perplexity = min(30, (len(table) - 1) / 3)  # scikit-learn's default, or less where there are few emotions
    tsne = TSNE(perplexity=perplexity, init="random", method="exact", random_state=dataset.seed)
    table[["tsne_1", "tsne_2"]] = tsne.fit_transform(latent_means)
    return table


def _pair_table(summary: _Summary, peaks: ByEmotion, dataset: Dataset) -> pd.DataFrame:
    """Return a row for each ordered pair of emotions: four cosines, and the counts of shared and unique features."""
    mean_residuals = summary.by_emotion(summary.raw, dataset)
    latent_means = summary.by_emotion(summary.means, dataset)
    fires = peaks > 0
    indicators = fires.astype(np.float32)
    n_shared = (indicators @ indicators.T).astype(int)
    exclusive_cosines = [_exclusive_similarity(emotion, latent_means, fires) for emotion in range(len(latent_means))]
    columns = {
        "raw": cosine_similarity(mean_residuals - mean_residuals.mean(0)),
        "latent": cosine_similarity(latent_means),
        "latent_centred": cosine_similarity(latent_means - latent_means.mean(0)),
        "exclusive": np.stack(exclusive_cosines),
        "shared": n_shared,
        "unique": n_shared.diagonal()[:, None] - n_shared,
    }
    names = dataset.emotions.names
    index = pd.MultiIndex.from_product([names, names], names=["emotion", "other"])
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index).reset_index()


def _exclusive_similarity(
    emotion: int, latent_means: ByEmotion, fires: Bool[np.ndarray, "emotion latent"]
) -> Float[np.ndarray, " emotion"]:
    """Return the circumplex study's cosine of one emotion with each, over the features that fire for just one of the
    two. Its cosine with itself is taken as 1."""
    fires_for_one = fires != fires[emotion]
    this = latent_means[emotion] * fires_for_one
    others = latent_means * fires_for_one
    norm_products = np.linalg.norm(this, axis=1) * np.linalg.norm(others, axis=1)
    cosines = (this * others).sum(1) / np.maximum(norm_products, 1e-30)
    is_itself = np.arange(len(latent_means)) == emotion
    return np.where(is_itself, 1, cosines)


def _signature_table(peaks: ByEmotion, emotions: Emotions, top: int) -> pd.DataFrame:
    """Return each emotion's `top` signature features by peak, with a row for their peak in every emotion."""
    rows = []
    for name, emotion_peaks, is_signature in zip(emotions.names, peaks, selectivity.signature(peaks), strict=True):
        signatures = np.flatnonzero(is_signature)
        highest_first = signatures[np.argsort(-emotion_peaks[signatures], kind="stable")]
        for rank, feature in enumerate(highest_first[:top], 1):
            for other, peak in zip(emotions.names, peaks[:, feature], strict=True):
                rows.append((name, rank, feature, other, peak))
    return pd.DataFrame(rows, columns=["emotion", "rank", "feature", "in_emotion", "peak"])


def _latent_table(peaks: ByEmotion, emotions: Emotions) -> pd.DataFrame:
    """Return a row for each emotion and each feature that fires in it."""
    emotion, feature = np.nonzero(peaks > 0)
    return pd.DataFrame(
        {
            "emotion": np.array(emotions.names)[emotion],
            "feature": feature,
            "peak": peaks[emotion, feature],
            "exclusive": selectivity.exclusive(peaks)[emotion, feature],
        }
    )


def _passage_table(
    model: Model, dictionary: Dictionary, stories: StoryTokens, summary: _Summary, shown: Int[np.ndarray, " feature"]
) -> pd.DataFrame:
    """Return the tokens around each `shown` feature's peak, in the few stories where it peaks highest."""
    best_stories = np.argsort(-summary.peaks[:, shown], axis=0, kind="stable")[:BROWSED]  # rank × shown feature
    rows = []
    for story, residuals, positions in stories.by_story():
        if story not in best_stories:
            continue
        prompt = stories.prompts[story]
        emotion = stories.corpus.stories[story].emotion
        latents = dictionary.encode(residuals)
        pieces = list(model.chat.pieces(prompt.ids))
        ranks, columns = np.nonzero(best_stories == story)
        for rank, feature in zip(ranks, shown[columns], strict=True):
            activations = torch.zeros(len(prompt.ids)).index_copy(0, positions, latents[:, feature])
            peak_position = int(activations.argmax())
            start = max(prompt.start, peak_position - PASSAGE_TOKENS)
            stop = min(prompt.stop, peak_position + PASSAGE_TOKENS)
            for position in range(start, stop):
                rows.append((feature, rank + 1, emotion, pieces[position], float(activations[position])))
    table = pd.DataFrame(rows, columns=["feature", "passage", "emotion", "token", "activation"])
    return table.sort_values(["feature", "passage"], kind="stable", ignore_index=True)
