"""Edits of the residual stream along a direction: in what way, and on which tokens.

Every way of steering or ablating is a case of one formula, which `Edit` states. So a batch whose rows each have their
own edits needs only tables of that formula's numbers, and one hook at each layer applies them to all rows at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mi_emotions.errors import InputError
from mi_emotions.models.backend import Activations, Changes
from mi_emotions.models.chat import Prompt
from mi_emotions.models.directions import Direction
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.steering_options import Where

FOREVER = 1 << 40
"""A position that no reply reaches."""
N_COEFFICIENTS = 5
"""An edit's coefficients are its push (strength · scale), `ablation`, `centre`, `only_lowers` and `keeps_norm`."""
SMALLEST_NORM = 1e-30
"""A norm is raised to this before it is divided by."""

PositionRanges = list[tuple[int, int]]
"""The start and the stop of each of some ranges of positions."""


@dataclass(frozen=True, eq=False)
class Edit:
    """Steering along a direction, ablation of it, or both.

    A token's residual stream `h` becomes `h + (strength·scale − ablation·(h·d − centre))·d`, where `d` is the
    direction's unit vector and `scale` is its scale.
    """

    direction: Direction
    strength: float = 0.0
    ablation: float = 0.0
    """The share of the way by which the projection on the direction is pulled to `centre`."""
    centre: float = 0.0
    only_lowers: bool = False
    """Whether to leave alone a token whose projection would rise, which makes the edit a cap."""
    keeps_norm: bool = False
    """Whether to scale each token back to the norm that it had, which makes the edit a rotation."""
    where: Where = "reply"

    def spans(self, prompt: Prompt) -> PositionRanges:
        """Return the ranges of positions that this edit acts on, in the prompt and its reply.

        For `reply` and `assistant`, the reply's range begins at the prompt's last token, but never at position 0.
        """
        if isinstance(self.where, tuple):
            return [self.where]
        if self.where == "all":
            return [(0, FOREVER)]

        spans = [(turn.start, turn.stop) for turn in prompt.spans if turn.role == self.where]
        if self.where in ("reply", "assistant"):
            reply_start = max(len(prompt.ids) - 1, 1)
            spans.append((reply_start, FOREVER))
        if not spans:
            raise InputError(
                f"A prompt has no {self.where} message to steer, or none that the chat template shows: give it as a "
                "conversation that has one."
            )
        return spans


def require_reached(edits: Sequence[Edit], length: int) -> None:
    """Refuse a range of positions that begins after the last of `length` tokens, and so would steer nothing."""
    for edit in edits:
        if isinstance(edit.where, tuple):
            start, _ = edit.where
            if 0 < length <= start:
                raise InputError(f"`where` is {edit.where}, but the last position here is {length - 1}.")


class _PlacedEdit(NamedTuple):
    """An edit, and the positions that it acts on in its row of a batch."""

    edit: Edit
    spans: PositionRanges


class _EditTables(NamedTuple):
    """A batch's edits at one layer, as tensors.

    Slot i holds the i-th edit of every row. Where a row has fewer edits or spans than others, its entries are zero. The
    range from 0 to 0 holds no position, so they change nothing.
    """

    vectors: Float[Tensor, "slot row d_model"]
    coefficients: Float[Tensor, "slot row coefficient"]
    spans: Int[Tensor, "slot row span 2"]


class BatchEdits:
    """The edits of every row of a batch, as changes that apply each row's edits in order with no loop over rows."""

    def __init__(self, rows: Sequence[Sequence[Edit]], prompts: Sequence[Prompt]) -> None:
        """Take the edits of each row, and the prompt of each row."""
        placed_rows: list[list[_PlacedEdit]] = []
        for edits, prompt in zip(rows, prompts, strict=True):
            placed_rows.append([_PlacedEdit(edit, edit.spans(prompt)) for edit in edits])

        self.first_edited = [_first_edited_position(placed_edits) for placed_edits in placed_rows]
        """Each row's first edited position. Before it nothing changes, so the rows can share their work."""

        layers = {edit.direction.layer for edits in rows for edit in edits}
        self.changes: Changes = {HookSite(layer): partial(_apply, _tables(placed_rows, layer)) for layer in layers}


def _first_edited_position(placed_edits: Sequence[_PlacedEdit]) -> int:
    starts = [start for placed in placed_edits for start, stop in placed.spans if start < stop]
    return min([FOREVER, *starts])


def _tables(placed_rows: Sequence[Sequence[_PlacedEdit]], layer: int) -> _EditTables:
    """Gather each row's edits at `layer` into tensors. At least one row must have an edit there."""
    rows_at_layer: list[list[_PlacedEdit]] = []
    for placed_edits in placed_rows:
        rows_at_layer.append([placed for placed in placed_edits if placed.edit.direction.layer == layer])
    all_at_layer = [placed for placed_edits in rows_at_layer for placed in placed_edits]

    n_slots = max(map(len, rows_at_layer))
    n_rows = len(rows_at_layer)
    n_spans = max(len(placed.spans) for placed in all_at_layer)
    d_model = len(all_at_layer[0].edit.direction.vector)
    tables = _EditTables(
        vectors=torch.zeros(n_slots, n_rows, d_model),
        coefficients=torch.zeros(n_slots, n_rows, N_COEFFICIENTS),
        spans=torch.zeros(n_slots, n_rows, n_spans, 2, dtype=torch.long),
    )

    for row, placed_edits in enumerate(rows_at_layer):
        for slot, (edit, spans) in enumerate(placed_edits):
            tables.vectors[slot, row] = edit.direction.vector
            tables.spans[slot, row, : len(spans)] = torch.tensor(spans)
            push = edit.strength * edit.direction.scale
            coefficients = [push, edit.ablation, edit.centre, edit.only_lowers, edit.keeps_norm]
            tables.coefficients[slot, row] = torch.tensor(coefficients)
    return tables


def _apply(
    tables: _EditTables, residuals: Activations, rows: Int[Tensor, " token"], positions: Int[Tensor, " token"]
) -> Activations:
    """Return some tokens' residual stream after the edits in `tables`, given each token's row and position.

    The arithmetic is in float32. Each slot's edit is computed for every token, and kept only for those in its spans.
    """
    device = residuals.device
    edited = residuals.float()
    rows = rows.to(device)
    positions = positions.to(device)[:, None]
    tables_by_token = [table.to(device)[:, rows] for table in tables]

    for vectors, coefficients, spans in zip(*tables_by_token, strict=True):
        push, ablation, centre, only_lowers, keeps_norm = coefficients.T[..., None]  # each is token × 1
        projection = (edited * vectors).sum(-1, keepdim=True)
        step = push - ablation * (projection - centre)
        step = torch.where(only_lowers > 0, step.clamp(max=0), step)
        moved = edited + step * vectors

        old_norm = edited.norm(dim=-1, keepdim=True)
        new_norm = moved.norm(dim=-1, keepdim=True).clamp(min=SMALLEST_NORM)
        moved = torch.where(keeps_norm > 0, moved * old_norm / new_norm, moved)

        starts, stops = spans.unbind(-1)
        is_inside = ((starts <= positions) & (positions < stops)).any(-1, keepdim=True)
        edited = torch.where(is_inside, moved, edited)
    return edited.to(residuals.dtype)
