"""What the circumplex experiment did, in sentences for a paper."""

from mi_emotions.data import builtin
from mi_emotions.experiments.circumplex.result import Circumplex, CircumplexNumbers
from mi_emotions.framework.paragraph import stories_source
from mi_emotions.methods.alignment import PERMUTATIONS
from mi_emotions.methods.outliers import OUTLIER
from mi_emotions.methods.plane import PlaneFit
from mi_emotions.report.published import CIRCUMPLEX_STUDY, WARRINER


def method(result: Circumplex) -> str:
    """Return a paragraph for a paper on how the stories were read, and their components tested."""
    sentences = [
        _data_sentence(result),
        _readout_sentence(result),
        _components_sentence(result),
        _split_sentence(result),
        _test_sentence(result),
        _controls_sentence(result.numbers),
        _fitted_sentence(result),
    ]
    return " ".join(filter(None, sentences))


def _data_sentence(result: Circumplex) -> str:
    stories = result.stories.loc[result.stories["emotion"] != builtin.NEUTRAL]
    source = stories_source(result.record.settings)
    n_topics = len(set(stories["topic"].dropna()) - {""})
    topics = f", on {n_topics:,} topics" if n_topics > 1 else ""
    return f"We used {len(stories):,} {source}, each labelled with one of {len(result.emotions)} emotions{topics}."


def _readout_sentence(result: Circumplex) -> str:
    settings = result.record.settings["circumplex"]
    question = f"the question “{settings['question']}”" if isinstance(settings["question"], str) else "our own question"
    cue = f"“{settings['cue']}”" if isinstance(settings["cue"], str) else "our own words"
    token_mean = "as the mean over the story's tokens"
    if result.numbers.study_readout == "reply":
        token_mean += " when it stood as the reply to a prompt that named its emotion"
    return (
        f"We followed each story with {question}, began the model's reply with {cue}, and read the residual stream "
        f"(hook_resid_pre) at the last token of that beginning (the cued readout), and also {token_mean}."
    )


def _components_sentence(result: Circumplex) -> str:
    numbers = result.numbers
    settings = result.record.settings["circumplex"]
    steps = []
    if settings["remove_neutral"]:
        steps.append("projecting out the direction of a neutral sentence")
    if settings["rescale_outliers"]:
        steps.append(f"scaling down any dimension with over {OUTLIER} times the median spread")
    prepared = f", after {' and '.join(steps)}" if steps else ""
    return (
        f"We took the principal components of the emotions' mean vectors{prepared}, and examined "
        f"{_top_components(numbers.cued)} for the cued readout and, following {CIRCUMPLEX_STUDY}, "
        f"{_top_components(numbers.study)} for the token mean."
    )


def _top_components(fit: PlaneFit) -> str:
    components = f"the top {fit.top}" if fit.top else "the leading ones"
    return f"{components} at layer {fit.layer}"


def _split_sentence(result: Circumplex) -> str:
    is_chosen = result.record.settings["circumplex"]["layer"] is None
    if result.numbers.in_sample:
        choice = "chose the cued readout's layer, " if is_chosen else ""
        return f"We held no stories out, so we {choice}fitted the components and tested them on the same stories."

    stories = result.stories.loc[result.stories["emotion"] != builtin.NEUTRAL]
    sizes = stories["part"].value_counts()
    has_topics = any(stories["topic"].dropna())
    how = "by topic" if has_topics else "within each emotion"
    choice = "chose the cued readout's layer on the validation stories, " if is_chosen else ""
    return (
        f"We split the stories {how} into {sizes['train']:,} for training, {sizes['validation']:,} for validation and "
        f"{sizes['test']:,} for testing, {choice}fitted the components on the first two parts, and measured them on "
        "the third."
    )


def _test_sentence(result: Circumplex) -> str:
    numbers = result.numbers
    has_ratings = numbers.fitted_cued.layer is not None
    if not has_ratings:
        return "We had too few distinct ratings of these emotions to test the components against valence and arousal."

    n_rated = result.emotions["human_valence"].count()
    ratings = f"the human valence and arousal ratings of {n_rated} emotions from {WARRINER}"
    if result.record.settings.get("ratings"):
        ratings = f"our own valence and arousal ratings of {n_rated} emotions"
    if numbers.cued.alignment is None:
        return f"We correlated two of the components with {ratings}, and tested that by permuting the emotions."
    return (
        f"We regressed {ratings} on those components, and took each bias-corrected multiple correlation with a 95% "
        f"interval over emotions and a p-value from {PERMUTATIONS:,} permutations of what the other rating left "
        "unexplained, each of which repeated any choice of layer."
    )


def _controls_sentence(numbers: CircumplexNumbers) -> str:
    baselines = []
    if numbers.tfidf:
        baselines.append("TF-IDF vectors of the stories")
    if numbers.unembedding:
        baselines.append("the unembedding directions of the emotion words")
    controls = []
    if baselines:
        controls.append(f"repeated the analysis on {' and on '.join(baselines)}")
    if numbers.leak:
        controls.append("read the replies again after a prompt that named another emotion")
    return f"As controls, we {', and '.join(controls)}." if controls else ""


def _fitted_sentence(result: Circumplex) -> str:
    numbers = result.numbers
    settings = result.record.settings
    if numbers.fitted_cued.layer is None:
        return ""
    more_texts = ""
    if settings["stories"] == "bundled":
        more_texts = ", with short model-written texts added to the stories"
    graded_on = "texts" if numbers.in_sample else "test texts"
    return (
        "Separately, we fitted linear valence and arousal axes to the ratings, on the cued readout at layer "
        f"{numbers.fitted_cued.layer}{more_texts}, and graded them by Pearson's r on the {graded_on} of emotions that "
        "were left out of the fit."
    )
