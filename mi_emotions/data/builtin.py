"""The texts that ship with the package, all model-written, and the human ratings of the twelve emotions."""

import csv
from pathlib import Path

from mi_emotions.data.inputs import Story, Triple, iter_texts, read_stories, read_triples
from mi_emotions.data.ratings import WARRINER

FOLDER = Path(__file__).with_name("bundled")

NEUTRAL = "neutral"
"""The label of stories that carry no emotion. They are shown and measured, but no axis is fitted to them."""

RATINGS = WARRINER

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


def stories() -> list[Story]:
    return [story for topic in TOPICS for story in read_stories(FOLDER / "stories" / f"{topic}.csv")]


def sentences() -> list[Story]:
    """Short texts on the same topics, so that the fitted axes also suit single sentences."""
    return read_stories(FOLDER / "sentences.csv")


def rated_texts() -> dict[str, tuple[float, float]]:
    """Headlines, letters, fiction and the like, mostly mild, each with a model's valence and arousal from 1 to 9."""
    with (FOLDER / "rated_texts.csv").open(encoding="utf-8", newline="") as file:
        return {row["text"]: (float(row["valence"]), float(row["arousal"])) for row in csv.DictReader(file)}


def all_stories() -> tuple[list[Story], dict[str, tuple[float, float]]]:
    """All that bundled axes learn from."""
    return stories() + sentences(), rated_texts()


def triples() -> list[Triple]:
    return read_triples(FOLDER / "triples.csv")


def neutral_prompts() -> list[str]:
    return [row.text for row in iter_texts(FOLDER / "neutral_prompts.csv")]


def story_prompts() -> list[str]:
    return [row.text for row in iter_texts(FOLDER / "story_prompts.csv")]
