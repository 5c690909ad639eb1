"""Activation patching: which runs a sweep needs, and its effects as one tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.models.backend import Backend, Branch, Metric
from mi_emotions.models.chat import Ids, shared_prefix
from mi_emotions.models.hook_sites import HookSite

Positions = Literal["last", "each", "all"]


@dataclass(frozen=True, eq=False)
class Sweep:
    clean: Float[Tensor, "pair ..."]
    corrupted: Float[Tensor, "pair ..."]
    effects: Float[Tensor, "pair layer ..."]
    """The patched score less the corrupted one. With `positions="each"` a position axis follows the layer's,
    aligned at the prompts' ends, and NaN where the clean prompt has no counterpart."""

    @property
    def gaps(self) -> Float[Tensor, "pair ..."]:
        return self.clean - self.corrupted


def first_patchable(clean: Ids, corrupted: Ids) -> int:
    """The first position of `corrupted` that has a counterpart after the shared prefix, counting from the ends."""
    return min(shared_prefix(clean, corrupted) + max(len(corrupted) - len(clean), 0), len(corrupted) - 1)


def sweep(
    backend: Backend, pairs: Sequence[tuple[Ids, Ids]], sites: Sequence[HookSite], metric: Metric, positions: Positions
) -> Sweep:
    longest = max(len(corrupted) for _, corrupted in pairs)
    groups: list[list[Branch]] = []
    unpatched: dict[Ids, int] = {}  # each prompt is scored once, so equal prompts have a gap of exactly 0
    cells: list[tuple[int, int, int, int]] = []
    total = 0
    for corrupted, alike in groupby(enumerate(pairs), key=lambda item: item[1][1]):
        group: list[Branch] = []
        for pair, (clean, _) in alike:
            for ids in (corrupted, clean):
                if ids not in unpatched:
                    unpatched[ids] = total + len(group)
                    group.append(Branch(ids))
            for start, count in _spans(clean, corrupted, positions):
                for at, site in enumerate(sites):
                    column = longest - len(corrupted) + start if positions == "each" else 0
                    cells.append((total + len(group), pair, at, column))
                    group.append(Branch(corrupted, site, start, count, clean))
        groups.append(group)
        total += len(group)

    scores = backend.score(groups, metric).float()
    clean_scores, corrupted_scores = (scores[[unpatched[pair[side]] for pair in pairs]] for side in (0, 1))
    effects = torch.zeros(len(pairs), len(sites), longest if positions == "each" else 1, *scores.shape[1:])
    if positions == "each":
        for pair, (clean, corrupted) in enumerate(pairs):
            padding = longest - len(corrupted)
            effects[pair, :, :padding] = torch.nan
            unmatched = slice(padding + shared_prefix(clean, corrupted), padding + first_patchable(clean, corrupted))
            effects[pair, :, unmatched] = torch.nan
    branch, pair_of, site_of, column_of = torch.tensor(cells, dtype=torch.long).reshape(-1, 4).T
    effects[pair_of, site_of, column_of] = scores[branch] - corrupted_scores[pair_of]
    return Sweep(clean_scores, corrupted_scores, effects if positions == "each" else effects[:, :, 0])


def _spans(clean: Ids, corrupted: Ids, positions: Positions) -> list[tuple[int, int]]:
    if clean == corrupted:
        return []
    first, length = first_patchable(clean, corrupted), len(corrupted)
    if positions == "each":
        return [(start, 1) for start in range(first, length)]
    return [(first, length - first)] if positions == "all" else [(length - 1, 1)]
