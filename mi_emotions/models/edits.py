"""Edits of the residual stream along a direction: in what way, and on which tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mi_emotions.errors import InputError
from mi_emotions.models.backend import Changes
from mi_emotions.models.chat import Prompt
from mi_emotions.models.directions import Direction
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.steering_options import Where

FOREVER = 1 << 40


@dataclass(frozen=True, eq=False)
class Edit:
    """`h + (strength·scale − ablation·(h·d − centre))·d`: steering, ablation or both."""

    direction: Direction
    strength: float = 0.0
    ablation: float = 0.0
    centre: float = 0.0
    only_lowers: bool = False
    keeps_norm: bool = False
    where: Where = "reply"

    def spans(self, prompt: Prompt) -> list[tuple[int, int]]:
        """Of positions in the prompt and its reply. `reply` and `assistant` begin at the prompt's last token."""
        if isinstance(self.where, tuple):
            return [self.where]
        reply = [(max(len(prompt.ids) - 1, 1), FOREVER)] * (self.where in ("reply", "assistant"))
        spans = (
            [(0, FOREVER)] if self.where == "all" else [(t.start, t.stop) for t in prompt.spans if t.role == self.where]
        )
        if not spans + reply:
            raise InputError(f"A prompt has no {self.where} message to steer: give it as a conversation that has one.")
        return spans + reply


def require_reached(edits: Sequence[Edit], length: int) -> None:
    """Refuse a range of positions that begins after the last of `length` tokens, and so would steer nothing."""
    for edit in edits:
        if isinstance(edit.where, tuple) and edit.where[0] >= length > 0:
            raise InputError(f"`where` is {edit.where}, but the last position here is {length - 1}.")


class BatchEdits:
    """The edits of every row of a batch, applied in order with no loop over rows."""

    def __init__(self, rows: Sequence[Sequence[Edit]], prompts: Sequence[Prompt]) -> None:
        spans = [[edit.spans(prompt) for edit in row] for row, prompt in zip(rows, prompts, strict=True)]
        self.firsts = [min([FOREVER, *(start for one in row for start, _ in one)]) for row in spans]
        """Before these positions nothing changes, so the rows can share their work."""
        self.changes: Changes = {
            HookSite(layer): partial(_apply, *_tables(rows, spans, layer))
            for layer in {e.direction.layer for row in rows for e in row}
        }


def _tables(
    rows: Sequence[Sequence[Edit]], spans: list[list[list[tuple[int, int]]]], layer: int
) -> tuple[Tensor, Tensor, Tensor]:
    here = [
        [pair for pair in zip(*row, strict=True) if pair[0].direction.layer == layer]
        for row in zip(rows, spans, strict=True)
    ]
    shape, pairs = (max(map(len, here)), len(rows)), [pair for row in here for pair in row]
    vectors, numbers = torch.zeros(*shape, len(pairs[0][0].direction.vector)), torch.zeros(*shape, 5)
    bounds = torch.zeros(*shape, max(len(own) for _, own in pairs), 2, dtype=torch.long)
    for row, edits in enumerate(here):
        for slot, (edit, own) in enumerate(edits):
            vectors[slot, row], bounds[slot, row, : len(own)] = edit.direction.vector, torch.tensor(own)
            push = edit.strength * edit.direction.scale
            numbers[slot, row] = torch.tensor([push, edit.ablation, edit.centre, edit.only_lowers, edit.keeps_norm])
    return vectors, numbers, bounds


def _apply(
    vectors: Float[Tensor, "slot row d_model"],
    numbers: Float[Tensor, "slot row 5"],
    bounds: Int[Tensor, "slot row span 2"],
    h: Float[Tensor, "token d_model"],
    rows: Int[Tensor, " token"],
    positions: Int[Tensor, " token"],
) -> Float[Tensor, "token d_model"]:
    edited, rows, positions = h.float(), rows.to(h.device), positions.to(h.device)[:, None]
    for d, settings, spans in zip(*(table.to(h.device)[:, rows] for table in (vectors, numbers, bounds)), strict=True):
        push, ablation, centre, only_lowers, keeps_norm = settings.T[..., None]
        step = push - ablation * ((edited * d).sum(-1, keepdim=True) - centre)
        moved = edited + step.clamp(max=0).where(only_lowers > 0, step) * d
        restored = moved * edited.norm(dim=-1, keepdim=True) / moved.norm(dim=-1, keepdim=True).clamp(min=1e-30)
        is_inside = ((spans[..., 0] <= positions) & (positions < spans[..., 1])).any(-1, keepdim=True)
        edited = restored.where(keeps_norm > 0, moved).where(is_inside, edited)
    return edited.to(h.dtype)
