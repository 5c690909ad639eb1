"""The stories of a study: bundled, the user's, or written by the model and saved as readable text."""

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
IRREGULAR = {"angry": ["anger(ed|s)?"], "sad": ["sadde(r|st|ned)"], "calm": ["calme(r|st)"]}
SYSTEM = "You are a creative writer. Output only the story text."
REQUEST = (
    "Write a detailed story about a character feeling {emotion}.{topic} "
    "You must NEVER use the word '{emotion}' or any direct synonyms."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class StorySet:
    stories: list[Story]
    split: Split
    notes: list[str]


def story_prompt(model: Model, emotion: str, topic: str | None) -> Prompt:
    about = f" The story is about {builtin.TOPICS[topic]}." if topic else ""
    return model.chat.prompt(REQUEST.format(emotion=emotion, topic=about), SYSTEM)


def names_emotion(text: str, emotion: str) -> bool:
    """Whether the word or a plain form of it occurs: happy, happiness, unhappy, boring, but not border."""
    stem = re.sub("(ed|y|e)$", "", emotion) if len(emotion) > 4 else emotion
    ending = "(e|ed|es|s|y|ier|iest|ily|iness|ing|ly|ely|edly|ness|ment|ement|edom|ion|ation)?"
    forms = [rf"(un)?{re.escape(stem)}{ending}", *IRREGULAR.get(emotion, ())]
    in_unspaced_script = not emotion.isascii() and emotion in text.lower()
    return in_unspaced_script or re.search(rf"\b({'|'.join(forms)})\b", text, re.IGNORECASE) is not None


def write_stories(
    model: Model, wanted: Sequence[Story], settings: GeneratedSettings, seed: int, store: Store
) -> list[Story]:
    """One story for each emotion and topic in `wanted`, less those that named their emotion every time."""
    write = partial(_write_stories, model, wanted, settings, seed)
    path = store.path("stories", f"{identity(write)}.jsonl")
    with store.lock(path.name):
        if path.exists() and (stories := read_generated(path)) is not None:
            return stories
    stories = write(store)
    stamp = {"format_version": FORMAT_VERSION, "checksum": digest(stories)}
    rows = [asdict(story) | stamp for story in stories]
    write_atomically(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
    return stories


def _write_stories(
    model: Model, wanted: Sequence[Story], settings: GeneratedSettings, seed: int, store: Store
) -> list[Story]:
    prompts = [story_prompt(model, story.emotion, story.topic) for story in wanted]
    texts: dict[int, str] = {}
    for attempt in range(ATTEMPTS):
        todo = [index for index in range(len(wanted)) if index not in texts]
        requests = [Request(prompts[index], seed * 1_000_003 + index * ATTEMPTS + attempt) for index in todo]
        label = f"Writing {len(todo)} stories" + (" again" if attempt else "")
        for index, reply in zip(
            todo, stored_replies(model, requests, settings.max_tokens, settings.temperature, store, label), strict=True
        ):
            text = tidy_text(model.chat.decode(reply))
            if text and not (settings.reject_named and names_emotion(text, wanted[index].emotion)):
                texts[index] = text
    return [replace(wanted[index], text=texts[index]) for index in sorted(texts)]


def read_generated(path: Path) -> list[Story] | None:
    """None if the file is damaged. It is then kept under another name, since it may have been edited."""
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
    """A story that is too long with this question and cue is refused by its row."""
    model, study, store, names, notes = job.model, job.study, job.store, job.study.emotion_names(), []
    if study.stories == "generated":
        topics = cycle(builtin.TOPICS if study.generated.topics else [None])
        wanted = [Story(name, "", topic) for topic in islice(topics, study.generated.per_emotion) for name in names]
        stories = write_stories(model, wanted, study.generated, study.seed, store)
        if missing := set(names) - {story.emotion for story in stories}:
            raise InputError(
                f"The model wrote no usable story for {', '.join(sorted(missing))}: each was empty or named its "
                "emotion. Raise generated.per_emotion, or set generated.reject_named = false."
            )
        if len(stories) < len(wanted):
            notes.append(
                f"{len(wanted) - len(stories)} of {len(wanted)} generated stories were empty or named their emotion, "
                "and were dropped."
            )
    else:
        bundled = {"bundled": builtin.stories, "wide": builtin.wide_stories}
        stories = bundled[study.stories]() if isinstance(study.stories, str) else study.stories
        for number, story in enumerate(stories, 1):
            with blaming(f"Row {number} of the stories, below any header"):
                model.chat.prompt(story.text, None, question, cue)
        stories = [story for story in stories if story.emotion in (*names, builtin.NEUTRAL)]
    return story_set(stories, list(builtin.TOPICS) if study.stories in ("bundled", "generated") else (), notes)


def story_set(given: Sequence[Story], topics: Sequence[str] = (), notes: Sequence[str] = ()) -> StorySet:
    """A repeated story is kept once, so that no copy of a training story is among the unseen ones."""
    notes, stories = list(notes), list(compress(given, first_uses([f"{s.emotion}\0{s.text}"] for s in given)))
    if len(stories) < len(given):
        notes.append(f"{len(given) - len(stories)} of {len(given)} stories repeat an earlier one, and were left out.")
    split = split_stories(stories, topics)
    if split.in_sample:
        notes.append(
            "Too few stories to hold any out, so every figure is in-sample: 12 topics, or 12 stories an emotion, "
            "are enough."
        )
    return StorySet(stories, split, notes)
