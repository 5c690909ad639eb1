"""What a `Model` asks of a backend, and the types that pass between them.

There are two backends. `HookedBackend` answers with TransformerLens hooks. `PackedBackend` answers with packs, which
hold many prompts and patched runs of them in one sequence.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from typing import NamedTuple, Protocol

from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from mi_emotions.models.chat import Ids, Prompt
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.kv_cache import KVCache
from mi_emotions.models.prompt_trees import PromptTree

Activations = Float[Tensor, "token d_model"]
Change = Callable[[Activations, Int[Tensor, " token"], Int[Tensor, " token"]], Activations]
"""A function that returns new activations for some tokens. It takes their activations, the index of each token's
prompt, and each token's position."""
Changes = Mapping[HookSite, Change]
"""The change to make at each of some sites."""


@dataclass(frozen=True)
class Metric:
    """A function of next-token logits. If it names `tokens`, it is given those columns alone."""

    function: Callable[[Float[Tensor, "row column"]], Float[Tensor, "row ..."]]
    tokens: tuple[int, ...] | None = None

    def __call__(self, logits: Float[Tensor, "*batch vocab"]) -> Float[Tensor, "..."]:
        """Score logits that cover the whole vocabulary. The result keeps their batch dimensions."""
        rows = logits.reshape(-1, logits.shape[-1])
        if self.tokens is not None:
            rows = rows[:, list(self.tokens)]
        scores = self.function(rows)
        return scores.reshape(logits.shape[:-1] + scores.shape[1:])


@dataclass(frozen=True, eq=False, slots=True)
class Branch:
    """One run of the prompt `ids`, patched at `site` from position `start`. A branch with no site is unpatched."""

    ids: Ids
    site: HookSite | None = None
    start: int = 0
    count: int = 1
    donor: Ids | None = None
    """The prompt whose activations replace those at `count` positions. The two prompts are aligned at their ends."""
    push: Float[Tensor, " d_model"] | None = None
    """A vector that is added to the last token's activations."""


@dataclass(frozen=True, eq=False)
class Trace:
    """What was recorded in one prompt's forward pass."""

    residuals: Float[Tensor, "site token d_model"]
    """The activations of the whole prompt at each site, in the model's dtype."""
    losses: Float[Tensor, " text_token"] | None
    """The negative log-probability of each token of the text, if that was asked for."""


class TextResiduals(NamedTuple):
    """A prompt's activations at the tokens of its text and at its last token, without the rest of the template."""

    text: Float[Tensor, "site token d_model"]
    """The activations of the text's own tokens."""
    last: Float[Tensor, "site d_model"]
    """The activations of the prompt's last token."""

    @classmethod
    def of(cls, prompt: Prompt, trace: Trace) -> "TextResiduals":
        """Pick them out of the trace of the whole prompt."""
        return cls(text=trace.residuals[:, prompt.start : prompt.stop], last=trace.residuals[:, -1])


Walk = Iterator[tuple[int, TextResiduals]]
"""The activations of some forks, in any order, each with its index among the forks of all the trees."""


def walk_by_tracing(trees: Sequence[PromptTree], trace: Callable[[Prompt], Trace]) -> Walk:
    """Walk the plain way: run each fork as a whole prompt. Those that never leave the trunk share one run of it."""
    indices = count()
    for tree in trees:
        trunk = cache(partial(trace, tree.trunk))
        for fork in tree.forks:
            residuals = trace(tree.whole(fork)).residuals if fork.tail else trunk().residuals[:, : fork.n_shared]
            yield next(indices), TextResiduals(residuals[:, fork.text.start : fork.text.stop], residuals[:, -1])


class Decoder(Protocol):
    """Runs a batch of replies forward, by one token for each call."""

    def __call__(
        self, newest: Int[Tensor, " row"], kept_rows: Int[Tensor, " row"] | None = None
    ) -> Float[Tensor, "row vocab"]:
        """Return the logits of each row's next token.

        Args:
            newest: Each row's newest token. In the first call, that is the last token of its prompt.
            kept_rows: The indices, among the rows of the call before, of those that are left. The default is all.
        """
        ...


class Backend(Protocol):
    """The ways in which a model is run: to trace prompts, walk a conversation, score patched runs, and decode."""

    def trace(
        self, prompts: Sequence[Prompt], sites: Sequence[HookSite], losses: bool, changes: Changes
    ) -> Iterator[tuple[int, Trace]]:
        """Yield each prompt's index and trace, in any order. `changes` apply to the tokens of the text."""
        ...

    def walk(self, trees: Sequence[PromptTree], sites: Sequence[HookSite], kv_cache: KVCache | None = None) -> Walk:
        """Yield the activations of each fork's text.

        If the backend can use `kv_cache`, the first trunk starts from it, and it is left holding the last.
        """
        ...

    def score(self, groups: Sequence[Sequence[Branch]], metric: Metric) -> Float[Tensor, "branch ..."]:
        """Return the metric of every branch, in order. The branches of a group have prompts in common."""
        ...

    def decoder(
        self,
        prompts: Sequence[Ids],
        steps: int,
        changes: Changes,
        first_edited: Sequence[int] = (),
        kv_cache: KVCache | None = None,
    ) -> Decoder:
        """Return a decoder for up to `steps` tokens of a reply to each prompt.

        `changes` apply to each prompt and its reply from that prompt's position in `first_edited` on.
        """
        ...


class StopForward(Exception):
    """A hook raises this to end a forward pass once the last layer of interest is read."""


@contextmanager
def removing(handles: Iterable[RemovableHandle]) -> Iterator[None]:
    """Remove these hooks on the way out, whatever happens, and nobody else's."""
    with ExitStack() as stack:
        for handle in handles:
            stack.callback(handle.remove)
        yield
