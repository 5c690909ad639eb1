"""The packed sweep: many prompts and many patched runs of them in one forward pass.

A pack is a tree of rows. Each row is one token at its true position, and attends only to itself and its
ancestors, so it computes just what it would compute in its own prompt.

- Prompts that begin alike share the rows of that beginning, as in a trie. A prompt's *path* is the list of its rows.
- A patch at layer L and position p changes nothing before p and nothing below L. Its run is thus a branch:
  copies of the rows from p on, hung under the row at p − 1.
- A copy is *born* at layer L, from the residual that its source row has there: the donor prompt's row where
  the patch writes, and the row it copies elsewhere. Until then it does not exist, and costs nothing.

Rows are sorted by the layer of their birth, so the rows alive at any layer are the first n, and their mask
is the top left corner of the pack's. Larger packs make the matrix products more efficient, but the mask
is quadratic in a pack.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mi_emotions.models.backend import Branch
from mi_emotions.models.chat import Ids
from mi_emotions.models.hook_sites import HookSite

PACK_ROWS = 1024
"""The number of rows that a pack has, roughly, unless another budget is given."""
ROOT = -1
"""The parent of a prompt's first token."""
FROM_THE_START = -1
"""The layer of birth of a row that is no copy, and so begins as its token's embedding."""


def residual_layer(site: HookSite) -> int:
    """Return the layer of a site in the residual stream. A pack is read and changed only between blocks."""
    if site.kind != "resid_pre":
        raise ValueError(f"A pack cannot be hooked at {site.hook_name}: use the hooked backend for that.")
    return site.layer


@dataclass(frozen=True, slots=True)
class PackRow:
    """One token of a pack."""

    token: int
    position: int
    parent: int
    """The row of the token before it, or `ROOT`."""
    born: int = FROM_THE_START
    """The layer at whose input it joins the forward pass."""
    source: int = 0
    """The row whose residual stream a copy starts from. It means nothing for a row that is no copy."""


@dataclass(frozen=True, eq=False)
class Plan:
    """A pack as tensors, with its rows sorted by their layer of birth. Every index of a row follows that order."""

    tokens: Int[Tensor, " row"]
    positions: Int[Tensor, " row"]
    visible: Bool[Tensor, "row row"]
    """Whether the first row attends to the second, which it does to itself and its ancestors."""
    sources: Int[Tensor, " row"]
    """The row whose residual stream each copy starts from."""
    pushes: Float[Tensor, "row d_model"] | None
    """What is added to each row at its birth, or None if no branch has a push."""
    ends: Int[Tensor, " branch"]
    """The last row of each branch."""
    born: list[int]
    """Each row's layer of birth."""


@dataclass
class Pack:
    """A tree of rows that is built up one prompt or branch at a time. A parent always comes before its children."""

    rows: list[PackRow] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    """The last row of each branch."""
    pushes: dict[int, Tensor] = field(default_factory=dict)
    """The vector to add at birth, for each row that has one."""
    _children: dict[tuple[int, int], int] = field(default_factory=dict)
    """The trie: each row that prompts may share, by its parent and its token."""
    _paths: dict[Ids, list[int]] = field(default_factory=dict)
    """The path of each prompt that a branch has used."""

    def add_prompt(self, ids: Ids, shared: int | None = None, after: int = ROOT) -> list[int]:
        """Add the rows of a prompt that the pack does not have yet, and return the prompt's path.

        If `shared` is given, the rows after the first `shared` are this prompt's alone, and so may be changed. If
        `after` is given, the tokens follow that row, and the path is of them alone.
        """
        path: list[int] = []
        parent = after
        first_position = 0 if after == ROOT else self.rows[after].position + 1
        for position, token in enumerate(ids, first_position):
            new_row = len(self.rows)
            is_shareable = shared is None or position < shared
            row = self._children.setdefault((parent, token), new_row) if is_shareable else new_row
            if row == new_row:
                self.rows.append(PackRow(token, position, parent))
            path.append(row)
            parent = row
        return path

    def add_branch(self, branch: Branch) -> None:
        """Add a run: the prompts that it needs, and if it is patched, a copy of each row from the patch on."""
        path = self._path(branch.ids)
        if branch.site is None:
            self.ends.append(path[-1])
            return

        sources = path[branch.start :]
        if branch.donor:
            donor_rows = self._path(branch.donor)[-len(sources) :]  # the two prompts are aligned at their ends
            sources[: branch.count] = donor_rows[: branch.count]

        parent = path[branch.start - 1] if branch.start else ROOT
        for position, source in enumerate(sources, branch.start):
            copy = PackRow(branch.ids[position], position, parent, born=residual_layer(branch.site), source=source)
            self.rows.append(copy)
            parent = len(self.rows) - 1

        last_row = parent
        self.ends.append(last_row)
        if branch.push is not None:
            self.pushes[last_row] = branch.push

    def _path(self, ids: Ids) -> list[int]:
        if ids not in self._paths:
            self._paths[ids] = self.add_prompt(ids)
        return self._paths[ids]

    def is_full(self, budget: int) -> bool:
        """Return whether the pack has `budget` rows, and at least as many copies as rows of prompts.

        Without the second condition a long prompt would fill a pack by itself, and be run once for each branch.
        """
        n_prompt_rows = len(self._children)
        return len(self.rows) >= budget and len(self.rows) >= 2 * n_prompt_rows

    def plan(self, device: torch.device) -> Plan:
        """Return the pack as tensors on `device`, with its rows sorted by their layer of birth."""
        table = np.array([(row.token, row.position, row.parent, row.born, row.source) for row in self.rows])
        tokens, positions, parents, born, sources = table.T
        visible = _self_and_ancestors(parents)
        order = np.argsort(born, kind="stable")
        sorted_index = np.argsort(order)  # the index that each row has once they are sorted

        pushes = None
        if self.pushes:
            vectors = torch.stack(list(self.pushes.values())).float().cpu()
            pushes = torch.zeros(len(table), vectors.shape[1])
            pushes[sorted_index[list(self.pushes)]] = vectors

        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        return Plan(
            tokens=on_device(tokens[order]),
            positions=on_device(positions[order]),
            visible=on_device(visible[order][:, order]),
            sources=on_device(sorted_index[sources[order]]),
            pushes=None if pushes is None else pushes.to(device),
            ends=on_device(sorted_index[self.ends]),
            born=born[order].tolist(),
        )


def _self_and_ancestors(parents: Int[np.ndarray, " row"]) -> Bool[np.ndarray, "row row"]:
    """Return a tree's attention mask. A row sees itself, and all that its parent, which comes before it, sees."""
    visible = np.eye(len(parents), dtype=bool)
    for row, parent in enumerate(parents):
        if parent != ROOT:
            visible[row] |= visible[parent]
    return visible


def pack_branches(groups: Sequence[Sequence[Branch]], budget: int = PACK_ROWS) -> Iterator[Pack]:
    """Yield packs of about `budget` rows, which hold the branches in order.

    The branches of a group share prompts, so a pack ends between groups where it can. It may grow by half for that.
    """
    budget_within_group = budget * 3 // 2
    pack = Pack()
    for group in groups:
        for branch in group:
            if pack.is_full(budget_within_group):
                yield pack
                pack = Pack()
            pack.add_branch(branch)
        if len(pack.rows) >= budget:
            yield pack
            pack = Pack()
    if pack.rows:
        yield pack


def pack_prompts(
    prompts: Sequence[tuple[Ids, int | None]], budget: int = PACK_ROWS
) -> Iterator[tuple[Pack, dict[int, list[int]]]]:
    """Yield packs of whole prompts, shortest first, each with the paths of its prompts by their index.

    Args:
        prompts: Each prompt's token ids, and how many of its first rows it may share, or None for all.
        budget: A prompt starts a new pack if less than half of it would fit within this many rows.
    """

    def length_then_tokens(index: int) -> tuple[int, Ids]:
        ids, _ = prompts[index]
        return len(ids), ids

    pack = Pack()
    paths: dict[int, list[int]] = {}
    for index in sorted(range(len(prompts)), key=length_then_tokens):
        ids, shared = prompts[index]
        if paths and len(pack.rows) + len(ids) // 2 > budget:
            yield pack, paths
            pack = Pack()
            paths = {}
        paths[index] = pack.add_prompt(ids, shared)
    if paths:
        yield pack, paths
