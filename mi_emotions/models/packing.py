"""The packed sweep: many prompts and many patched runs of them in one forward pass.

A pack is a tree of rows. Each row is one token at its true position, and attends only to itself and its
ancestors, so it computes just what it would compute in its own prompt.

- Prompts that begin alike share the rows of that beginning, as in a trie.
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
from mi_emotions.models.chat import Ids, Prompt, shared_prefix
from mi_emotions.models.hook_sites import HookSite

PACK_ROWS = 1024
ROOT = -1
FROM_THE_START = -1


def residual_layer(site: HookSite) -> int:
    """The layer of a site in the residual stream. A pack is read and changed only between blocks."""
    if site.kind != "resid_pre":
        raise ValueError(f"A pack cannot be hooked at {site.hook_name}: use the hooked backend for that.")
    return site.layer


@dataclass(frozen=True, slots=True)
class PackRow:
    token: int
    position: int
    parent: int
    born: int = FROM_THE_START
    source: int = 0


@dataclass(frozen=True, eq=False)
class Plan:
    """A pack as tensors, its rows sorted by birth."""

    tokens: Int[Tensor, " row"]
    positions: Int[Tensor, " row"]
    visible: Bool[Tensor, "row row"]
    sources: Int[Tensor, " row"]
    pushes: Float[Tensor, "row d_model"] | None
    ends: Int[Tensor, " branch"]
    born: list[int]


@dataclass
class Pack:
    rows: list[PackRow] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    """The last row of each branch."""
    pushes: dict[int, Tensor] = field(default_factory=dict)
    _children: dict[tuple[int, int], int] = field(default_factory=dict)
    _paths: dict[Ids, list[int]] = field(default_factory=dict)

    def add_prompt(self, ids: Ids, shared: int | None = None) -> list[int]:
        """The prompt's rows. Those after the first `shared` are its alone, and may be changed."""
        path: list[int] = []
        for position, token in enumerate(ids):
            parent, row = path[-1] if path else ROOT, len(self.rows)
            if shared is None or position < shared:
                row = self._children.setdefault((parent, token), row)
            if row == len(self.rows):
                self.rows.append(PackRow(token, position, parent))
            path.append(row)
        return path

    def add_branch(self, branch: Branch) -> None:
        path = self._path(branch.ids)
        if branch.site is None:
            self.ends.append(path[-1])
            return
        sources = path[branch.start :]
        if branch.donor:
            sources[: branch.count] = self._path(branch.donor)[-len(sources) :][: branch.count]
        parent = path[branch.start - 1] if branch.start else ROOT
        for position, source in enumerate(sources, branch.start):
            self.rows.append(PackRow(branch.ids[position], position, parent, residual_layer(branch.site), source))
            parent = len(self.rows) - 1
        self.ends.append(parent)
        if branch.push is not None:
            self.pushes[parent] = branch.push

    def _path(self, ids: Ids) -> list[int]:
        if ids not in self._paths:
            self._paths[ids] = self.add_prompt(ids)
        return self._paths[ids]

    def is_full(self, budget: int) -> bool:
        """Long prompts get room for as many copies as they have rows, or they would run once per branch."""
        return len(self.rows) >= budget and len(self.rows) >= 2 * len(self._children)

    def plan(self, device: torch.device) -> Plan:
        table = np.array([(r.token, r.position, r.parent, r.born, r.source) for r in self.rows])
        tokens, positions, parents, born, sources = table.T
        visible = np.eye(len(table), dtype=bool)
        for row, parent in enumerate(parents):
            if parent != ROOT:
                visible[row] |= visible[parent]
        order = np.argsort(born, kind="stable")
        place = np.argsort(order)
        pushes = None
        if self.pushes:
            given = torch.stack(list(self.pushes.values())).float().cpu()
            pushes = torch.zeros(len(table), given.shape[1])
            pushes[place[list(self.pushes)]] = given
        arrays = (tokens[order], positions[order], visible[order][:, order], place[sources[order]], place[self.ends])
        ids, at, mask, origins, ends = (torch.from_numpy(array).to(device) for array in arrays)
        return Plan(ids, at, mask, origins, None if pushes is None else pushes.to(device), ends, born[order].tolist())


def pack_branches(groups: Sequence[Sequence[Branch]], budget: int = PACK_ROWS) -> Iterator[Pack]:
    """Packs of about `budget` rows. One ends between groups where it can, since a group shares prompts."""
    pack = Pack()
    for group in groups:
        for branch in group:
            if pack.is_full(budget * 3 // 2):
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
    """Packs of whole prompts, shortest first, each with the rows of its prompts by their index."""
    pack, paths = Pack(), {}
    for index in sorted(range(len(prompts)), key=lambda index: (len(prompts[index][0]), prompts[index][0])):
        ids, shared = prompts[index]
        if len(pack.rows) + len(ids) // 2 > budget and paths:
            yield pack, paths
            pack, paths = Pack(), {}
        paths[index] = pack.add_prompt(ids, shared)
    if paths:
        yield pack, paths


def runs_of_prompts(prompts: Sequence[Prompt], budget: int = PACK_ROWS) -> Iterator[list[Prompt]]:
    """In order, in runs that each add about `budget` tokens to what the prompts before them hold."""
    run, rows, previous = [], 0, ()
    for prompt in prompts:
        new = len(prompt.ids) - shared_prefix(previous, prompt.ids)
        if run and rows + new // 2 > budget:
            yield run
            run, rows = [], 0
        run, rows, previous = [*run, prompt], rows + new, prompt.ids
    if run:
        yield run
