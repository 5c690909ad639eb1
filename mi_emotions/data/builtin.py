"""The texts that ship with the package, all model-written, and the human ratings of the twelve emotions."""

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mi_emotions.data.inputs import Story, Triple, iter_texts, read_stories, read_triples
from mi_emotions.data.ratings import WARRINER

FOLDER = Path(__file__).with_name("bundled")

NEUTRAL = "neutral"
"""The label of stories that carry no emotion. They are shown and measured, but no axis is fitted to them."""

QUESTION = "How does the writer of this text feel?"
"""What a model is asked after a text, so that its answer can be read."""
CUE = 'In one word, the writer is feeling "'
"""The words with which that answer is made to begin."""

RATINGS = WARRINER
"""The human valence and arousal of each of the twelve emotions, from 1 to 9."""

# The ratings of the emotions of `wide_stories`, from the same source. "loving" and "relieved" go unrated.
WIDE_RATINGS = RATINGS | {
    "afraid": (2.25, 5.12), "amazed": (7.55, 5.95), "amused": (7.05, 4.27), "annoyed": (2.80, 5.29),
    "anxious": (3.80, 6.20), "ashamed": (2.52, 5.65), "cheerful": (8.00, 5.76), "defiant": (4.12, 5.90),
    "desperate": (3.19, 5.00), "disgusted": (2.68, 4.89), "docile": (5.75, 2.47), "eager": (6.37, 5.78),
    "ecstatic": (6.45, 6.95), "embarrassed": (3.51, 5.38), "frustrated": (2.55, 5.40), "gloomy": (3.15, 3.32),
    "grateful": (7.50, 4.29), "guilty": (3.09, 4.65), "heartbroken": (1.95, 6.60), "hopeful": (7.44, 4.84),
    "hopeless": (2.20, 4.52), "hurt": (2.45, 4.72), "hysterical": (4.58, 6.33), "impatient": (3.53, 4.61),
    "indifferent": (4.28, 3.19), "infatuated": (6.00, 6.00), "inspired": (6.89, 5.56), "jealous": (2.38, 5.90),
    "listless": (3.84, 3.33), "lonely": (2.67, 4.37), "nostalgic": (6.68, 4.37), "overwhelmed": (2.80, 4.90),
    "patient": (6.71, 2.77), "peaceful": (8.00, 4.38), "playful": (7.63, 5.89), "proud": (7.00, 5.55),
    "puzzled": (4.60, 4.43), "reflective": (5.57, 3.38), "regretful": (3.10, 4.56), "resentful": (3.00, 4.35),
    "restless": (3.63, 4.05), "safe": (7.70, 3.14), "satisfied": (7.16, 3.95), "scornful": (2.50, 4.71),
    "sentimental": (6.27, 2.95), "sleepy": (4.36, 3.04), "smug": (3.68, 3.50), "stubborn": (3.74, 4.13),
    "surprised": (6.57, 5.95), "suspicious": (3.48, 5.00), "sympathetic": (6.67, 3.29), "terrified": (2.51, 6.10),
    "triumphant": (7.45, 5.05), "uneasy": (2.86, 4.48), "valiant": (6.21, 4.90), "vigilant": (5.95, 5.19),
    "vulnerable": (3.57, 4.50), "weary": (3.25, 2.90),
}  # fmt: skip

TOPICS = {
    "airport": "an airport or a flight",
    "birthday": "a birthday",
    "childcare": "looking after a child",
    "commute": "a journey to work",
    "concert": "a concert or a rehearsal",
    "dog": "a dog",
    "exam": "an exam",
    "garden": "a garden",
    "hike": "a walk in the hills",
    "hospital": "a visit to a hospital",
    "kitchen": "cooking a meal",
    "letter": "a letter or a parcel",
    "market": "shopping at a market",
    "match": "a sports match",
    "money": "bills or savings",
    "moving": "moving house",
    "neighbour": "a neighbour",
    "nightshift": "working a night shift",
    "office": "a day at an office",
    "phone": "a phone call",
    "repair": "repairing something",
    "sea": "the sea or a boat",
    "snow": "a day of snow",
    "wedding": "a wedding",
}
"""The name of each topic, which is also that of its file of stories, and a phrase that describes it."""


def stories() -> list[Story]:
    """Return the stories of the twelve emotions and the neutral ones, topic by topic."""
    return [story for topic in TOPICS for story in read_stories(FOLDER / "stories" / f"{topic}.csv")]


@cache
def wide_stories() -> list[Story]:
    """Return the wide set: 72 emotions and a neutral story on each of 12 topics.

    A topic fixes person, tense and punctuation.
    """
    return read_stories(FOLDER / "wide")


class EverydayText(NamedTuple):
    """A short, flat text of the kind that people write, with its model-labelled emotion, valence and arousal."""

    voice: str
    """Who writes it, such as a teenager or a coding agent. A voice's texts are held out together."""
    role: str
    emotion: str
    valence: float
    arousal: float
    before: str
    """The message that it answers, if it is a reply."""
    text: str


def everyday_texts() -> list[EverydayText]:
    """Return the everyday set: in each of 20 voices, a text for each emotion of the wide set and eight neutral ones."""
    texts = []
    for path in sorted((FOLDER / "everyday").glob("*.csv")):
        for row in _rows_at(path):
            ratings = float(row["valence"]), float(row["arousal"])
            texts.append(EverydayText(path.stem, row["role"], row["emotion"], *ratings, row["before"], row["text"]))
    return texts


def rows(file_name: str) -> list[dict[str, str]]:
    """Return the rows of a bundled table.

    Write its name out in full, since that is how stored work is known to depend on it.
    """
    return _rows_at(FOLDER / file_name)


def _rows_at(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def neutral_texts() -> list[str]:
    """Return the stories and sentences that are labelled neutral, and then the neutral prompts."""
    labelled = stories() + sentences() + wide_stories()
    neutral_stories = [story.text for story in labelled if story.emotion == NEUTRAL]
    return neutral_stories + neutral_prompts()


def sentences() -> list[Story]:
    """Return short texts on the same topics, so that the fitted axes also suit single sentences."""
    return read_stories(FOLDER / "sentences.csv")


def rated_texts() -> dict[str, tuple[float, float]]:
    """Return texts with their model-labelled valence and arousal, from 1 to 9.

    They are headlines, letters, fiction and the like, and mostly mild.
    """
    return {row["text"]: (float(row["valence"]), float(row["arousal"])) for row in rows("rated_texts.csv")}


def all_stories() -> tuple[list[Story], dict[str, tuple[float, float]]]:
    """Return all that the bundled axes are fitted to: the texts labelled with an emotion, and the rated texts."""
    return stories() + sentences() + wide_stories(), rated_texts()


def triples() -> list[Triple]:
    return read_triples(FOLDER / "triples.csv")


def neutral_prompts() -> list[str]:
    return [row.text for row in iter_texts(FOLDER / "neutral_prompts.csv")]


def story_prompts() -> list[str]:
    return [row.text for row in iter_texts(FOLDER / "story_prompts.csv")]
