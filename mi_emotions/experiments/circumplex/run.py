"""How are emotions laid out in the residual stream?"""

from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from mi_emotions import progress
from mi_emotions.experiments.circumplex import CIRCUMPLEX, CircumplexSettings, controls
from mi_emotions.experiments.circumplex.fitting import TOP_COMPONENTS, ActivationsAt, Fitter, TrainingSet
from mi_emotions.experiments.circumplex.result import Circumplex, CircumplexNumbers
from mi_emotions.experiments.keywords import CircumplexKeywords
from mi_emotions.framework.job import Job, start_job
from mi_emotions.framework.settings import middle_layer, with_keywords
from mi_emotions.framework.study import Study
from mi_emotions.materials.stories import StorySet, get_stories
from mi_emotions.methods import plane
from mi_emotions.methods.axes import Axes
from mi_emotions.methods.geometry import POLES, Emotions
from mi_emotions.methods.plane import Dataset, LayerSearch
from mi_emotions.methods.readers import TokenColumns
from mi_emotions.methods.readouts import token_table
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.loading import AnyModel
from mi_emotions.store import Store


@with_keywords(CircumplexSettings)
def circumplex(
    model: AnyModel,
    study: Study | None = None,
    *,
    store: Store | str | Path | None = None,
    **settings: Unpack[CircumplexKeywords],
) -> Circumplex:
    """Test whether valence and arousal are the main axes of emotion, and fit the axes that read and steer.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        **settings: Any setting below, or any top-level one, such as `stories`, `ratings` or `seed`.

    Example:
        >>> me.circumplex(model, stories="mine.csv", store="work").verdicts["valence"]
    """
    with start_job(CIRCUMPLEX, model, study, store, settings) as job:
        return run(job)


def run(job: Job[CircumplexSettings]) -> Circumplex:
    model, study, store, settings, layers = job.model, job.study, job.store, job.settings, range(job.model.n_layers)
    study_layer = middle_layer(settings.study_layer, model.n_layers)
    candidates = layers[1:] or layers if settings.layer is None else [settings.layer]

    corpus = get_stories(job, settings.question, settings.cue)
    emotions = Emotions.build(study.emotion_names(), study.known_ratings())
    labels = emotions.index([story.emotion for story in corpus.stories])
    dataset = Dataset(emotions, labels, corpus.split, settings.rescale_outliers, study.seed)
    fitter = Fitter(job, corpus.stories)
    captured = fitter.capture((story.text for story in corpus.stories), "Reading stories")
    readers: dict[str, ActivationsAt] = {"cued": captured.last, "story": captured.mean}
    more: dict[str, Any] = {}
    if study.stories == "generated":
        readers["reply"], more["leak"] = controls.reply_readout(model, corpus.stories, dataset, study_layer, store)
    means = "reply" if "reply" in readers else "story"

    samples = {name: TrainingSet(name, read, dataset) for name, read in readers.items()}
    searches = {
        name: LayerSearch(read, layers, dataset, TOP_COMPONENTS[name], fitter.neutral(name))
        for name, read in readers.items()
    }
    judged = {
        "study": searches[means].judge([study_layer]),
        "cued": searches["cued"].judge(candidates),
        "story": searches["story"].judge(layers),
    }
    axes = {
        "study": fitter.principal(samples[means], study_layer),
        "cued_principal": fitter.principal(samples["cued"], judged["cued"].layer),
    }
    chosen = {}
    for sample in fitter.with_short_texts(corpus.stories, samples["cued"], samples["story"]):
        name = sample.readout
        grades = [fitter.grade(sample, layer) for layer in progress.track(layers, f"Grading {name} axes")]
        axes |= {f"{name}_{layer}": fitter.instrument(sample, layer, grades[layer]) for layer in layers}
        chosen[name] = fitter.choose(sample) or searches[name].judge(layers[1:] or layers).layer
        best = settings.layer if name == "cued" and settings.layer is not None else chosen[name]
        more[f"fitted_{name}"], axes["default" if name == "cued" else "tokens"] = grades[best], axes[f"{name}_{best}"]
    more |= judged | controls.baselines(model, corpus.stories, dataset)
    numbers = CircumplexNumbers(
        **more,
        study_readout=means,
        in_sample=corpus.split.in_sample,
        chance_accuracy=1 / len(emotions.names),
        chosen_layer=chosen["cued"],
        default_layer=axes["default"].site.layer,
        tokens_layer=axes["tokens"].site.layer,
    )
    tokens_of = "the study's reply means" if means == "reply" else "the stories' token means"
    found = *plane.verdicts(judged["cued"], "the cued readout"), *plane.verdicts(judged["study"], tokens_of)
    verdicts = dict[str, Verdict](
        zip(("cued", "valence", "arousal", "study", "study_valence", "study_arousal"), found, strict=True)
    )
    planes = {
        "turned_": searches["cued"].plane(judged["cued"].layer),
        "study_turned_": searches[means].plane(study_layer),
    }
    shown = list(
        {s.emotion: s for s, test in zip(corpus.stories, corpus.split.mask("test"), strict=True) if test}.values()
    )[:13]
    tokens = token_table(model, [story.text for story in shown], TokenColumns().adding(axes["tokens"])).drop(
        columns=["turn", "role"]
    )
    return Circumplex(
        job.record(numbers, verdicts, corpus.notes + plane.unrated_notes(emotions) + _naming_notes(emotions)),
        emotions=_emotion_table(dataset, readers, axes, planes),
        layers=pd.concat([search.table(name) for name, search in searches.items()], ignore_index=True),
        cosines=pd.concat(
            [plane.cosine_table(name, axes[name].emotions, axes[name].vectors) for name in ("study", "cued_principal")],
            ignore_index=True,
        ),
        stories=_story_table(corpus, axes["cued_principal"], readers["cued"]),
        tokens=tokens.assign(emotion=[shown[index].emotion for index in tokens["text"]]),
        all_axes=axes,
    )


def _naming_notes(emotions: Emotions) -> list[str]:
    notes = []
    for label, (high, low) in POLES.items():
        if label not in emotions.poles:
            notes.append(f"Without {high} and {low}, no component is named {label}.")
        elif (ends := tuple(emotions.names[at] for at in emotions.poles[label])) != (high, low):
            notes.append(
                f"Without {high} and {low}, {label} is the component that best parts {ends[0]} from {ends[1]}."
            )
    return notes


def _emotion_table(
    dataset: Dataset, readers: dict[str, ActivationsAt], axes: dict[str, Axes], planes: dict[str, np.ndarray]
) -> pd.DataFrame:
    table = pd.DataFrame({"emotion": dataset.emotions.names, "valence": np.nan, "arousal": np.nan})
    test = dataset.rows("test")
    for prefix, name in (("", "cued_principal"), ("study_", "study"), ("fitted_", "default")):
        pair = axes[name]
        scores = pair.scores(readers[pair.site.readout](pair.site.layer)[test]).double().numpy()
        if name != "default" or pair.unit == "rating":
            table[[prefix + label for label in pair.labels]] = dataset.means(scores, "test")
    table[["human_valence", "human_arousal"]] = dataset.emotions.ratings
    for prefix, points in planes.items() if dataset.emotions.rated.any() else ():
        table[[prefix + label for label in POLES]] = points
    return table


def _story_table(corpus: StorySet, axes: Axes, read: ActivationsAt) -> pd.DataFrame:
    table = pd.DataFrame(
        {
            "emotion": [s.emotion for s in corpus.stories],
            "topic": [s.topic or "" for s in corpus.stories],
            "part": corpus.split.parts,
        }
    )
    table[list(axes.labels)] = axes.scores(read(axes.site.layer)).numpy()
    return table.assign(text=[story.text for story in corpus.stories])
