"""Read the valence, arousal and emotions of any text, or of every turn of a conversation.

A text goes in a user's turn with a question after it, and the reply begins with a cue. Axes with the cued readout read
the residual stream at the cue's last token.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path

import pandas as pd

from mi_emotions import progress
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.turn_tables import OUR_COLUMNS
from mi_emotions.experiments.probes import PROBES
from mi_emotions.experiments.probes.result import Probes
from mi_emotions.framework.batches import Given, as_texts, batches, refuse_long_rows
from mi_emotions.framework.probe_reader import ProbeReader
from mi_emotions.framework.shipped import shipped_place
from mi_emotions.methods.axes import Axes
from mi_emotions.models.frozen_weights import frozen_weights
from mi_emotions.models.loading import AnyModel, load
from mi_emotions.models.model import Model
from mi_emotions.tasks.rating import Reading, TextRater


@frozen_weights()
def read(
    model: AnyModel,
    axes: Axes,
    texts: Given,
    *,
    probes: ProbeReader | None = None,
    emotions: Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    unchecked: bool = False,
) -> pd.DataFrame:
    """Rate texts or conversations.

    The table has a row for each text, with `text`, `valence` and `arousal` from 1 to 9 and a word for its `emotion`.
    For conversations it has a row for each message, and one for its reasoning and for its tool calls. Those begin with
    `conversation`, `turn` and `role`, and end with your own fields. A turn is read after those before it, and no later
    one affects it.

    Args:
        model: A `Model`, or anything that `load` takes.
        axes: From `circumplex` on the same model.
        texts: A text or a conversation, a list of either, or a file, folder or glob of them.
        probes: From `probes`. Each emotion adds a column, in units of its readings of neutral text. A concept adds
            one, with the label that it predicts.
        emotions: The emotions to give. The default is all of them.
        columns: A file's own column names, as `{"text": "body"}`.
        unchecked: Also give the scores of an axis that failed its own held-out test.

    Example:
        >>> me.read(model, plane.axes, ["The scan came back clear."])
        >>> me.read(model, plane.axes, [chat], probes=probes, emotions=["desperate"])
    """
    source = as_texts(texts, columns)
    loaded = load(model)
    rater = TextRater(loaded, axes, probes, emotions, unchecked, partial(_shipped_probes, loaded))
    questionnaire = rater.questionnaire
    refuse_long_rows(loaded, questionnaire.askings, source)
    for sentence in rater.withheld():
        progress.say(sentence)

    rows: list[TextRow] = []
    readings: list[Reading] = []
    for batch in batches(loaded, questionnaire, source, None):
        for rated in rater.rated(batch):
            rows += rated.rows
            readings += rated.readings
    table = pd.DataFrame(rater.cells(readings), columns=rater.columns)
    table.insert(0, "text", [row.text if source.files else row.cells["text"] for row in rows])
    if source.is_chat:
        table = _with_turns(table, rows)
    table.attrs["carried_from"] = axes.site.model.carried_from
    return table


def _with_turns(table: pd.DataFrame, rows: Sequence[TextRow]) -> pd.DataFrame:
    """Return the table with each row's place in its conversation in front, and the user's own fields behind."""
    cells = pd.DataFrame([row.cells for row in rows]) if rows else pd.DataFrame(columns=list(OUR_COLUMNS))
    places = cells.loc[:, ["conversation", "turn", "role"]].astype({"turn": int})
    if places["conversation"].astype(str).str.fullmatch(r"0|[1-9][0-9]{0,17}").all():
        places = places.astype({"conversation": int})
    own = cells.drop(columns=list(OUR_COLUMNS)).rename(columns={name: f"input_{name}" for name in table})
    return pd.concat([places, table, own], axis="columns")


def _shipped_probes(model: Model) -> Probes | None:
    place = shipped_place(PROBES.name, model)
    return _opened_once(place) if place else None


@cache
def _opened_once(place: Path) -> Probes:
    progress.say("Emotions are named by the text reader that ships with mi-emotions for this model.")
    return Probes.load(place)
