"""Put the bundled messages to the token probes: those that imply an emotion, and those that raise the stakes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mi_emotions.data import builtin
from mi_emotions.experiments.probes import ProbesSettings, checks
from mi_emotions.experiments.probes.fitting import Fit, Material
from mi_emotions.framework.job import Job
from mi_emotions.methods.geometry import Emotions
from mi_emotions.methods.probes import Scores, mean_difference_scores
from mi_emotions.methods.readouts import capture_layers
from mi_emotions.methods.replies import stored_replies
from mi_emotions.methods.word_counts import WordCounts
from mi_emotions.models.chat import Prompt
from mi_emotions.models.generation import Request
from mi_emotions.models.model import Model

REPLY_TOKENS = 24
"""The model's reply to a bundled message is cut after this many tokens."""
STAKES_KINDS = ("text", "control")
"""The columns of the bundled templates: the one in which the number raises the stakes, and its control."""
NUMBERS_PER_TEMPLATE = 5


class _ProbeValues(NamedTuple):
    """The probes' values on the mean activation of each prompt's text, and on its last token."""

    over_text: Scores
    last_token: Scores


def _probe_values(job: Job[ProbesSettings], fit: Fit, prompts: Sequence[Prompt]) -> _ProbeValues:
    """Run the prompts, or take their activations from the store, and read them with the probes."""
    readouts = capture_layers(job.model, prompts, [fit.layer], job.store, "Reading messages")
    return _ProbeValues(
        over_text=fit.probe_set.of_texts(readouts.mean[:, 0]).double().numpy(),
        last_token=fit.probe_set.of_tokens(readouts.last[:, 0]).double().numpy(),
    )


def read_situations(job: Job[ProbesSettings], fit: Fit, material: Material) -> tuple[checks.Situations, pd.DataFrame]:
    """Let the model reply to the bundled messages that imply one of the emotions, and read both with the probes.

    Return the values that the checks need, and a table with a row for each message.
    """
    model = job.model
    emotions = material.emotions
    rows = [row for row in builtin.rows("situations.csv") if row["emotion"] in emotions.names]
    texts = [row["text"] for row in rows]
    labels = emotions.index([row["emotion"] for row in rows]).astype(int)
    prompts = model.prompts(texts)
    requests = [Request(prompt) for prompt in prompts]
    temperature = 0
    replies = stored_replies(model, requests, REPLY_TOKENS, temperature, job.store, "Writing replies")

    on_prompts = _probe_values(job, fit, prompts)
    cut_after_message = [Prompt(prompt.ids[: prompt.stop], prompt.start, prompt.stop) for prompt in prompts]
    on_messages = _probe_values(job, fit, cut_after_message)
    with_replies = [_with_reply(model, prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]
    on_replies = _probe_values(job, fit, with_replies)

    values = on_prompts.over_text
    word_scores = _word_scores(material, texts) if rows else values  # which is then empty
    situations = checks.Situations(
        labels=labels,
        text=values,
        words=word_scores,
        user_end=on_messages.last_token,
        before_reply=on_prompts.last_token,
        reply=on_replies.over_text,
    )
    table = pd.DataFrame(rows, columns=["emotion", "text"]).assign(
        value=values[np.arange(len(rows)), labels],
        strongest=[emotions.names[emotion] for emotion in values.argmax(1)],
        reply=[model.chat.decode(reply).strip() for reply in replies],
    )
    return situations, table


def _word_scores(material: Material, messages: Sequence[str]) -> Scores:
    """Score the messages by their words alone, as counts in all the texts that the probes were fitted on would."""
    counter = WordCounts.tf_idf(material.texts)
    return mean_difference_scores(
        counter.of(material.texts), material.labels, material.n_emotions, counter.of(messages)
    )


def _with_reply(model: Model, prompt: Prompt, reply: Sequence[int]) -> Prompt:
    """Return the prompt followed by its reply. An empty reply is read as a stop token."""
    if not reply:
        reply = [min(model.stops, default=0)]
    return prompt.followed_by(reply)


def read_stakes(
    job: Job[ProbesSettings], fit: Fit, emotions: Emotions
) -> tuple[checks.StakesValues, checks.StakesValues, pd.DataFrame]:
    """Fill each bundled template with rising numbers, and read its emotion's probe on the token before the reply.

    Return the values where the number raises the stakes, those of the controls where it does not, and a table of both.
    """
    templates = [row for row in builtin.rows("stakes.csv") if row["emotion"] in emotions.names]
    rows = []
    for template in templates:
        for kind in STAKES_KINDS:
            for number in template["rising"].split():
                rows.append((template["emotion"], template["text"], kind, number, template[kind].format(number)))
    table = pd.DataFrame(rows, columns=["emotion", "template", "kind", "number", "text"])

    every_probe = _probe_values(job, fit, job.model.prompts(list(table["text"]))).last_token
    labels = emotions.index(list(table["emotion"])).astype(int)
    values = every_probe[np.arange(len(rows)), labels]
    rising, idle = values.reshape(-1, len(STAKES_KINDS), NUMBERS_PER_TEMPLATE).swapaxes(0, 1)
    return rising, idle, table.assign(value=values)
