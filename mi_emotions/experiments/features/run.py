"""Which sparse features carry the emotions? The study's nine analyses, and controls beside them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.metrics.pairwise import cosine_similarity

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
from mi_emotions.materials.stories import get_stories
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
"""On each side of the peak."""
MIN_LEAD = 0.05
"""In AUROC, over features of the words alone."""


@dataclass(frozen=True, eq=False)
class _Summary:
    """Of each story's tokens."""

    tokens: Float[np.ndarray, " story"]
    raw: Float[np.ndarray, "story d_model"]
    means: Float[np.ndarray, "story latent"]
    peaks: Float[np.ndarray, "story latent"]
    active: Float[np.ndarray, " story"]
    error: Float[np.ndarray, " story"]

    @classmethod
    def of(cls, stories: StoryTokens, dictionary: Dictionary) -> "_Summary":
        rows = {}
        for at, h, _ in stories.by_story():
            h = h if len(h) else torch.zeros(1, h.shape[1])
            z = dictionary.encode(h)
            error = (dictionary.reconstruct(h) - h).square().mean()
            rows[at] = (
                torch.tensor(float(len(h))),
                h.mean(0),
                z.mean(0),
                z.amax(0),
                (z > 0).sum(1).float().mean(),
                error,
            )
        return cls(*(torch.stack(column).numpy() for column in zip(*(rows[at] for at in sorted(rows)), strict=True)))

    def by_emotion(self, values: np.ndarray, dataset: Dataset, rows: np.ndarray | bool = True) -> np.ndarray:
        """The mean over each emotion's tokens."""
        weights = (dataset.labels == np.arange(len(dataset.emotions.names))[:, None]) * self.tokens * rows
        return (weights / weights.sum(1, keepdims=True)) @ values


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
    is_named = isinstance(sae, str | Path)
    named = {"sae": sae} if is_named else {}
    given = {"circumplex": plane, "sae": None if is_named else sae}
    with start_job(FEATURES, model, study, store, {**settings, **named}, given) as job:
        return run(job)


def prepare(runner: Runner) -> None:
    """Refuse another model's SAE before the long steps."""
    if FEATURES.of(runner.study).sae:
        load_sae(FEATURES.of(runner.study).sae, runner.model().id, carry=FEATURES.of(runner.study).carry)


def run(job: Job[FeaturesSettings]) -> Features:
    model, study, store = job.model, job.study, job.store
    sae = job.given["sae"] if "sae" in job.given else job.settings.sae or job.needed(SAE)
    dictionary = load_sae(sae.sae if isinstance(sae, TrainedSae) else sae, model.id, carry=job.settings.carry)
    plane, corpus = job.needed(CIRCUMPLEX), get_stories(job)
    emotions = Emotions.build(study.emotion_names(), {})
    dataset = Dataset(
        emotions, emotions.index([story.emotion for story in corpus.stories]), corpus.split, seed=study.seed
    )
    stories = StoryTokens(model, corpus, dictionary.layer, store)
    summary = _Summary.of(stories, dictionary)
    peaks = selectivity.peaks_by_emotion(summary.peaks, dataset.labels, len(emotions.names))
    selector = Selector(summary.means, dataset, job.settings.top)
    selection, counts = selector.select(dataset.labels), selectivity.against_shuffles(selector, summary.peaks)
    tokens = [prompt.ids[prompt.start : prompt.stop] for prompt in stories.prompts]
    beyond = selector.beyond(selectivity.word_features(tokens, dictionary.d_sae, study.seed))
    exclusivity = selectivity.exclusivity(summary.peaks, dataset)

    numbers = FeaturesNumbers(
        layer=dictionary.layer,
        width=dictionary.d_sae,
        counts=counts,
        picked=selection.latents.size,
        beyond_words=beyond,
        exclusivity=exclusivity,
        in_sample=corpus.split.in_sample,
    )
    verdicts = feature_verdicts(counts["exclusive"], exclusivity, beyond, dataset)
    if not isinstance(sae, TrainedSae):
        card = stories.grade(dictionary, Moments.of(stories.parts["train"]))
        numbers = numbers.model_copy(update={"quality": card})
        verdicts["quality"] = quality_verdict(card, corpus.split.in_sample, ours=False)
    return Features(
        job.record(
            numbers,
            verdicts,
            corpus.notes + [carried("The SAE", dictionary.model)] * bool(dictionary.model.carried_from),
        ),
        best=_best(model, dictionary, plane, selection, emotions, next(stories.by_story())[1][:8]),
        emotions=_emotion_table(summary, peaks, dataset, dictionary, selection),
        pairs=_pairs(summary, peaks, dataset),
        signatures=_signatures(peaks, emotions, job.settings.top),
        latents=_latents(peaks, emotions),
        passages=_passages(model, dictionary, stories, summary, np.unique(selection.latents[:, :BROWSED])),
    )


def feature_verdicts(
    only: Count, exclusivity: Exclusivity, beyond: BeyondWords, dataset: Dataset
) -> dict[str, Verdict]:
    emotions, control = len(dataset.emotions.names), "and the features picked tell the emotions apart on test topics"
    found = {
        "exclusive": Verdict(
            claim="Each emotion has a feature that fires for it alone",
            verdict=decide(exclusivity.repeated == emotions, exclusivity.ruled_out > 0),
            evidence=f"{only.count} features fire for one emotion only (shuffled labels: {only.shuffled:.0f}). "
            f"{exclusivity.repeated} of {emotions} emotions have one that does so again on unseen topics.",
            rule="Holds if every emotion's likeliest such feature is exclusive to it on test topics too, at p < 0.05. "
            "Does not hold if some emotion has none, over stories enough to rule out one that fires in half of them, "
            f"{control}.",
        ),
        "selective": Verdict(
            claim="Features pick out the emotions better than the stories' words alone do",
            verdict=decide(
                beyond.lead.positive(MIN_LEAD) == "holds" and beyond.latents.exceeds(0.5),
                beyond.lead.falls_short(MIN_LEAD) and beyond.best_lead.falls_short(MIN_LEAD),
            ),
            evidence=f"On unseen topics the features picked have a mean AUROC of {beyond.latents}, and features of the "
            f"words alone, picked the same way, {beyond.words}: a lead of {beyond.lead:+.2f}.",
            rule=f"Holds if the lead is at least {MIN_LEAD} and its interval over topics lies above 0. Does not hold "
            f"if that interval, and that of each emotion's first pick alone, lie below {MIN_LEAD}, {control}.",
        ),
    }
    blind = "The features do not tell these emotions apart at all, so the SAE or the stories may be at fault."
    return {
        name: verdict.requiring(not dataset.split.in_sample, IN_SAMPLE).controlled(beyond.latents.exceeds(0.5), blind)
        for name, verdict in found.items()
    }


def _best(
    model: Model,
    dictionary: Dictionary,
    plane: Circumplex,
    selection: Selection,
    emotions: Emotions,
    tokens: torch.Tensor,
) -> pd.DataFrame:
    rows = pd.MultiIndex.from_product(
        [emotions.names, range(1, selection.latents.shape[1] + 1)], names=["emotion", "rank"]
    )
    columns = {
        "feature": selection.latents,
        "auroc": selection.auroc,
        "test_auroc": selection.test_auroc,
        "confirmed": selection.confirmed,
    }
    table = pd.DataFrame({name: values.ravel() for name, values in columns.items()}, rows).reset_index()
    written = torch.nn.functional.normalize(dictionary.steps(selection.latents.ravel().tolist(), tokens), dim=-1)
    axes = plane.axes_at(dictionary.layer, "story")
    table[[f"{label}_cosine" for label in axes.labels]] = (written @ axes.directions.T).numpy()
    return table.assign(
        promotes=[" | ".join(token.strip() for token in tokens) for tokens in logit_lens(model, written, 6)]
    )


def _emotion_table(
    summary: _Summary, peaks: ByEmotion, dataset: Dataset, dictionary: Dictionary, selection: Selection
) -> pd.DataFrame:
    latent_means = summary.by_emotion(summary.means, dataset)
    only = selectivity.exclusive(peaks)
    table = pd.DataFrame(
        {
            "emotion": dataset.emotions.names,
            "l0_of_mean": (dictionary.encode(torch.from_numpy(summary.by_emotion(summary.raw, dataset)).float()) > 0)
            .sum(1)
            .numpy(),
            "l0_per_token": summary.by_emotion(summary.active, dataset),
            "exclusive": only.sum(1),
            "shared": ((peaks > 0) & ~only).sum(1),
            "confirmed": selection.confirmed.sum(1),
            "mse_train": summary.by_emotion(summary.error, dataset, dataset.rows("train")),
            "mse_test": summary.by_emotion(summary.error, dataset, dataset.rows("test")),
        }
    )
    table[["pca_1", "pca_2"]] = PCA(2, svd_solver="full").fit_transform(latent_means)
    tsne = TSNE(perplexity=min(30, (len(table) - 1) / 3), init="random", method="exact", random_state=dataset.seed)
    table[["tsne_1", "tsne_2"]] = tsne.fit_transform(latent_means)
    return table


def _pairs(summary: _Summary, peaks: ByEmotion, dataset: Dataset) -> pd.DataFrame:
    raw, latent = summary.by_emotion(summary.raw, dataset), summary.by_emotion(summary.means, dataset)
    fires = (peaks > 0).astype(np.float32)
    shared = (fires @ fires.T).astype(int)
    columns = {
        "raw": cosine_similarity(raw - raw.mean(0)),
        "latent": cosine_similarity(latent),
        "latent_centred": cosine_similarity(latent - latent.mean(0)),
        "exclusive": np.stack([_exclusive_similarity(at, latent, peaks > 0) for at in range(len(latent))]),
        "shared": shared,
        "unique": shared.diagonal()[:, None] - shared,
    }
    pairs = pd.MultiIndex.from_product([dataset.emotions.names] * 2, names=["emotion", "other"])
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, pairs).reset_index()


def _exclusive_similarity(at: int, latent: ByEmotion, fires: np.ndarray) -> Float[np.ndarray, " emotion"]:
    """The study's cosine over the features that fire for just one of the two, with itself taken as 1."""
    one_only = fires != fires[at]
    mine, theirs = latent[at] * one_only, latent * one_only
    lengths = np.linalg.norm(mine, axis=1) * np.linalg.norm(theirs, axis=1)
    return np.where(np.arange(len(latent)) == at, 1, (mine * theirs).sum(1) / np.maximum(lengths, 1e-30))


def _signatures(peaks: ByEmotion, emotions: Emotions, top: int) -> pd.DataFrame:
    rows = []
    for name, own, marked in zip(emotions.names, peaks, selectivity.signature(peaks), strict=True):
        for rank, feature in enumerate(sorted(np.flatnonzero(marked), key=lambda at: -own[at])[:top], 1):  # noqa: B023
            rows += [
                (name, rank, feature, other, peak)
                for other, peak in zip(emotions.names, peaks[:, feature], strict=True)
            ]
    return pd.DataFrame(rows, columns=["emotion", "rank", "feature", "in_emotion", "peak"])


def _latents(peaks: ByEmotion, emotions: Emotions) -> pd.DataFrame:
    """One row for each emotion and feature that fires in it."""
    emotion, feature = np.nonzero(peaks > 0)
    columns = {
        "feature": feature,
        "peak": peaks[emotion, feature],
        "exclusive": selectivity.exclusive(peaks)[emotion, feature],
    }
    return pd.DataFrame({"emotion": np.array(emotions.names)[emotion], **columns})


def _passages(
    model: Model, dictionary: Dictionary, stories: StoryTokens, summary: _Summary, shown: np.ndarray
) -> pd.DataFrame:
    best_stories = np.argsort(-summary.peaks[:, shown], axis=0, kind="stable")[:BROWSED]
    rows = []
    for story, h, positions in stories.by_story():
        if story not in best_stories:
            continue
        prompt, latents = stories.prompts[story], dictionary.encode(h)
        pieces = list(model.chat.pieces(prompt.ids))
        for rank, column in zip(*np.nonzero(best_stories == story), strict=True):
            feature = shown[column]
            activations = torch.zeros(len(prompt.ids)).index_copy(0, positions, latents[:, feature])
            peak = int(activations.argmax())
            window = range(max(prompt.start, peak - PASSAGE_TOKENS), min(prompt.stop, peak + PASSAGE_TOKENS))
            rows += [
                (feature, rank + 1, stories.corpus.stories[story].emotion, pieces[at], float(activations[at]))
                for at in window
            ]
    table = pd.DataFrame(rows, columns=["feature", "passage", "emotion", "token", "activation"])
    return table.sort_values(["feature", "passage"], kind="stable", ignore_index=True)
