"""Activation patching: which runs a sweep needs, and its effects as one tensor.

A pair has a clean prompt and a corrupted one, which a metric scores differently. A patched run is the corrupted
prompt's, with its activations at one site and some positions replaced by the clean prompt's. How far the score then
moves towards the clean one shows how much of the difference is carried there. A sweep does this at every site.

The two prompts may differ in length, so their positions are matched from the end, where the score is read. The tokens
that they both begin with have the same activations in both, and are never patched.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.models.backend import Backend, Branch, Metric
from mi_emotions.models.chat import Ids, shared_prefix
from mi_emotions.models.hook_sites import HookSite

Positions = Literal["last", "each", "all"]
"""What one run patches: the `last` token, `each` position in turn, or `all` positions at once."""


@dataclass(frozen=True, eq=False)
class Sweep:
    """The scores of each pair's two prompts, and the effect of patching at each layer."""

    clean: Float[Tensor, "pair ..."]
    corrupted: Float[Tensor, "pair ..."]
    effects: Float[Tensor, "pair layer ..."]
    """The patched score less the corrupted one. With `positions="each"`, a position axis follows the layer axis. It is
    aligned at the prompts' ends, and holds NaN where the clean prompt has no counterpart."""

    @property
    def gaps(self) -> Float[Tensor, "pair ..."]:
        """The clean score less the corrupted one."""
        return self.clean - self.corrupted


class _PatchedRun(NamedTuple):
    """A patched run's index, and the pair, site and column of the grid at which its effect belongs."""

    run: int
    pair: int
    site: int
    column: int
    """The position, with prompts aligned at their ends. It is 0 unless each position is patched in turn."""


class _Runs(NamedTuple):
    """The runs that a sweep needs. A run's index counts through all the groups, as the backend's scores do."""

    groups: list[list[Branch]]
    unpatched: dict[Ids, int]
    """The index of each prompt's unpatched run. A prompt is scored once, so equal prompts have a gap of exactly 0."""
    patched: list[_PatchedRun]


def first_patchable(clean: Ids, corrupted: Ids) -> int:
    """Return the first position of `corrupted` whose counterpart in `clean` comes after their shared prefix.

    Positions are matched from the prompts' ends. The result is never later than the last position.
    """
    n_extra_tokens = max(len(corrupted) - len(clean), 0)
    return min(shared_prefix(clean, corrupted) + n_extra_tokens, len(corrupted) - 1)


def sweep(
    backend: Backend, pairs: Sequence[tuple[Ids, Ids]], sites: Sequence[HookSite], metric: Metric, positions: Positions
) -> Sweep:
    """Patch each pair's clean activations into its corrupted run, at one site at a time.

    Args:
        backend: What runs the model. It is given all the runs at once, so that it can share work between them.
        pairs: The token ids of each clean prompt and of its corrupted one.
        sites: The sites at which to patch.
        metric: The score of a run's next-token logits.
        positions: Which positions a run patches.
    """
    longest = max(len(corrupted) for _, corrupted in pairs)
    runs = _list_runs(pairs, sites, positions, longest)
    scores = backend.score(runs.groups, metric).float()
    clean_scores = scores[[runs.unpatched[clean] for clean, _ in pairs]]
    corrupted_scores = scores[[runs.unpatched[corrupted] for _, corrupted in pairs]]

    n_columns = longest if positions == "each" else 1
    effects = torch.zeros(len(pairs), len(sites), n_columns, *scores.shape[1:])
    if positions == "each":
        _blank_unmatched_positions(effects, pairs, longest)
    run_indices, pair_indices, site_indices, columns = torch.tensor(runs.patched, dtype=torch.long).reshape(-1, 4).T
    effects[pair_indices, site_indices, columns] = scores[run_indices] - corrupted_scores[pair_indices]
    if positions != "each":
        effects = effects[:, :, 0]
    return Sweep(clean_scores, corrupted_scores, effects)


def _list_runs(
    pairs: Sequence[tuple[Ids, Ids]], sites: Sequence[HookSite], positions: Positions, longest: int
) -> _Runs:
    """List a sweep's runs, with one group for all neighbouring pairs that have the same corrupted prompt."""
    runs = _Runs(groups=[], unpatched={}, patched=[])
    n_runs = 0
    corrupted_prompts = [corrupted for _, corrupted in pairs]
    for corrupted, pair_indices in groupby(range(len(pairs)), key=lambda index: corrupted_prompts[index]):
        group: list[Branch] = []
        n_padding = longest - len(corrupted)
        for pair_index in pair_indices:
            clean, _ = pairs[pair_index]
            for ids in (corrupted, clean):
                if ids not in runs.unpatched:
                    runs.unpatched[ids] = n_runs
                    group.append(Branch(ids))
                    n_runs += 1
            for start, count in _patched_spans(clean, corrupted, positions):
                column = n_padding + start if positions == "each" else 0
                for site_index, site in enumerate(sites):
                    runs.patched.append(_PatchedRun(n_runs, pair_index, site_index, column))
                    group.append(Branch(corrupted, site, start, count, donor=clean))
                    n_runs += 1
        runs.groups.append(group)
    return runs


def _patched_spans(clean: Ids, corrupted: Ids, positions: Positions) -> list[tuple[int, int]]:
    """Return the first position and the number of positions that each of a pair's runs patches at one site."""
    if clean == corrupted:
        return []
    first = first_patchable(clean, corrupted)
    length = len(corrupted)
    if positions == "each":
        return [(start, 1) for start in range(first, length)]
    if positions == "all":
        return [(first, length - first)]
    return [(length - 1, 1)]


def _blank_unmatched_positions(
    effects: Float[Tensor, "pair site position ..."], pairs: Sequence[tuple[Ids, Ids]], longest: int
) -> None:
    """Write NaN before the start of each corrupted prompt, and at its tokens that have no clean counterpart."""
    for pair_index, (clean, corrupted) in enumerate(pairs):
        n_padding = longest - len(corrupted)
        effects[pair_index, :, :n_padding] = torch.nan
        unmatched_start = n_padding + shared_prefix(clean, corrupted)
        unmatched_stop = n_padding + first_patchable(clean, corrupted)
        effects[pair_index, :, unmatched_start:unmatched_stop] = torch.nan
