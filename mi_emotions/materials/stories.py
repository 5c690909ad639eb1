"""The stories that a `Study` names: bundled, the user's, or written by the model and saved as readable text."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import compress, cycle, islice
from pathlib import Path
from typing import Any

from mi_emotions.data import builtin
from mi_emotions.data.inputs import Story, tidy_text
from mi_emotions.errors import InputError, blaming
from mi_emotions.files import digest, file_digest, write_atomically
from mi_emotions.framework.job import Job
from mi_emotions.framework.study import GeneratedSettings
from mi_emotions.identity import identity
from mi_emotions.methods.replies import stored_replies
from mi_emotions.methods.splits import Split, first_uses, split_stories
from mi_emotions.models.chat import Prompt
from mi_emotions.models.generation import Request
from mi_emotions.models.model import Model
from mi_emotions.store import Store

FORMAT_VERSION = 1
ATTEMPTS = 4
"""How often the model is asked for a story before that story is given up."""
SEED_STRIDE = 1_000_003
"""The distance between the sampling seeds that two consecutive values of `Study.seed` give one story."""
IN_SAMPLE_NOTE = (
    "Too few stories to hold any out, so every figure is in-sample: 12 topics, or 12 stories an emotion, are enough."
)
IRREGULAR = {"angry": ["anger(ed|s)?"], "sad": ["sadde(r|st|ned)"], "calm": ["calme(r|st)"]}
"""Patterns for the forms of an emotion word that its stem and the usual endings do not give."""
SYSTEM = "You are a creative writer. Output only the story text."
REQUEST = (
    "Write a detailed story about a character feeling {emotion}.{topic} "
    "You must NEVER use the word '{emotion}' or any direct synonyms."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class StorySet:
    """Stories, their split into training and held-out parts, and the notes that a result should carry about them."""

    stories: list[Story]
    split: Split
    notes: list[str]


def story_prompt(model: Model, emotion: str, topic: str | None) -> Prompt:
    """Return the prompt that asks the model for a story about an emotion, on one of the bundled topics or on any."""
    about = f" The story is about {builtin.TOPICS[topic]}." if topic else ""
    return model.chat.prompt(REQUEST.format(emotion=emotion, topic=about), SYSTEM)


def names_emotion(text: str, emotion: str) -> bool:
    """Whether the word or a plain form of it occurs: happy, happiness, unhappy, boring, but not border."""
    stem = re.sub("(ed|y|e)$", "", emotion) if len(emotion) > 4 else emotion
    ending = "(e|ed|es|s|y|ier|iest|ily|iness|ing|ly|ely|edly|ness|ment|ement|edom|ion|ation)?"
    forms = [rf"(un)?{re.escape(stem)}{ending}", *IRREGULAR.get(emotion, ())]
    in_unspaced_script = not emotion.isascii() and emotion in text.lower()
    any_form = rf"\b({'|'.join(forms)})\b"
    return in_unspaced_script or re.search(any_form, text, re.IGNORECASE) is not None


def write_stories(
    model: Model, wanted: Sequence[Story], settings: GeneratedSettings, seed: int, store: Store
) -> list[Story]:
    """Return a story by the model for each emotion and topic in `wanted`, less those that `_write_stories` gives up.

    The stories are saved in the store as JSON lines, and are read from there the next time.
    """
    write = partial(_write_stories, model, wanted, settings, seed)
    path = store.path("stories", f"{identity(write)}.jsonl")
    with store.lock(path.name):
        saved = read_generated(path) if path.exists() else None
        if saved is not None:
            return saved
    stories = write(store)
    stamp = {"format_version": FORMAT_VERSION, "checksum": digest(stories)}
    rows = [asdict(story) | stamp for story in stories]
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
    write_atomically(path, "".join(lines).encode())
    return stories


def _write_stories(
    model: Model, wanted: Sequence[Story], settings: GeneratedSettings, seed: int, store: Store
) -> list[Story]:
    """Sample each story until it is usable, and give it up after `ATTEMPTS` tries.

    A story is unusable if it is empty, or if it names its emotion and the settings reject that.
    """
    prompts = [story_prompt(model, story.emotion, story.topic) for story in wanted]
    texts: dict[int, str] = {}
    for attempt in range(ATTEMPTS):
        unwritten = [index for index in range(len(wanted)) if index not in texts]
        requests = [Request(prompts[index], seed * SEED_STRIDE + index * ATTEMPTS + attempt) for index in unwritten]
        label = f"Writing {len(unwritten)} stories"
        if attempt > 0:
            label += " again"
        replies = stored_replies(model, requests, settings.max_tokens, settings.temperature, store, label)
        for index, reply in zip(unwritten, replies, strict=True):
            text = tidy_text(model.chat.decode(reply))
            if not text:
                continue
            if settings.reject_named and names_emotion(text, wanted[index].emotion):
                continue
            texts[index] = text
    return [replace(wanted[index], text=texts[index]) for index in sorted(texts)]


def read_generated(path: Path) -> list[Story] | None:
    """Return the stories that `write_stories` saved, or None if the file is damaged.

    The file is then kept under another name, since it may have been edited.
    """
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        stories = [Story(row["emotion"], row["text"], row["topic"]) for row in rows]
        if rows and rows[0]["checksum"] == digest(stories):
            return stories
    except (ValueError, KeyError, TypeError):
        pass
    kept = path.replace(path.with_suffix(f".changed-{file_digest(path)[:8]}.jsonl"))
    log.warning("%s is damaged or edited; writing it again. It is kept as %s.", path, kept.name)
    return None


def get_stories(job: Job[Any], question: str = "", cue: str = "") -> StorySet:
    """Return the stories that the job's `Study` names, with their split.

    `question` and `cue` are what will follow each story in its prompt, as in `Chat.prompt`. A bundled or user's story
    that is too long with them is refused by its row.
    """
    study = job.study
    model = job.model
    store = job.store
    emotions = study.emotion_names()
    if study.stories == "generated":
        stories, notes = _generated_stories(model, emotions, study.generated, study.seed, store)
        return story_set(stories, list(builtin.TOPICS), notes)

    bundled = {"bundled": builtin.stories, "wide": builtin.wide_stories}
    stories = bundled[study.stories]() if isinstance(study.stories, str) else study.stories
    for number, story in enumerate(stories, 1):
        with blaming(f"Row {number} of the stories, below any header"):
            model.chat.prompt(story.text, None, question, cue)
    stories = [story for story in stories if story.emotion in (*emotions, builtin.NEUTRAL)]
    topics = list(builtin.TOPICS) if study.stories == "bundled" else ()
    return story_set(stories, topics)


def _generated_stories(
    model: Model, emotions: Sequence[str], settings: GeneratedSettings, seed: int, store: Store
) -> tuple[list[Story], list[str]]:
    """Return the model's own stories, and a note if any were dropped. Every emotion must be left with at least one."""
    available_topics = builtin.TOPICS if settings.topics else [None]
    topics = islice(cycle(available_topics), settings.per_emotion)
    wanted = [Story(emotion, "", topic) for topic in topics for emotion in emotions]
    stories = write_stories(model, wanted, settings, seed, store)
    missing = set(emotions) - {story.emotion for story in stories}
    if missing:
        raise InputError(
            f"The model wrote no usable story for {', '.join(sorted(missing))}: each was empty or named its "
            "emotion. Raise generated.per_emotion, or set generated.reject_named = false."
        )
    notes = []
    if len(stories) < len(wanted):
        notes.append(
            f"{len(wanted) - len(stories)} of {len(wanted)} generated stories were empty or named their emotion, "
            "and were dropped."
        )
    return stories, notes


def story_set(given: Sequence[Story], topics: Sequence[str] = (), notes: Sequence[str] = ()) -> StorySet:
    """Split the stories into training and held-out parts, and add to `notes` whatever a reader should know of that.

    A repeated story is kept once, so that no copy of a training story is among the held-out ones. `topics` are all
    that were meant to be there, as in `split_stories`.
    """
    notes = list(notes)
    is_first_use = first_uses([f"{story.emotion}\0{story.text}"] for story in given)
    stories = list(compress(given, is_first_use))
    if len(stories) < len(given):
        notes.append(f"{len(given) - len(stories)} of {len(given)} stories repeat an earlier one, and were left out.")
    split = split_stories(stories, topics)
    if split.in_sample:
        notes.append(IN_SAMPLE_NOTE)
    return StorySet(stories, split, notes)
