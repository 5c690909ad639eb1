"""What the wrapper asks of a network. `plain` answers with TransformerLens hooks, `fast` with packs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from mi_emotions.models.chat import Ids, Prompt
from mi_emotions.models.hook_sites import HookSite

Activations = Float[Tensor, "token d_model"]
Change = Callable[[Activations, Int[Tensor, " token"], Int[Tensor, " token"]], Activations]
"""Takes some tokens, and for each the index of its prompt and its position."""
Changes = Mapping[HookSite, Change]
"""What to do to some tokens' activations, by site."""


@dataclass(frozen=True)
class Metric:
    """A function of next-token logits. If it names `tokens`, it is given those columns alone."""

    function: Callable[[Float[Tensor, "row column"]], Float[Tensor, "row ..."]]
    tokens: tuple[int, ...] | None = None

    def __call__(self, logits: Float[Tensor, "*batch vocab"]) -> Float[Tensor, "..."]:
        """The score of logits over the whole vocabulary."""
        rows = logits.reshape(-1, logits.shape[-1])
        scores = self.function(rows if self.tokens is None else rows[:, list(self.tokens)])
        return scores.reshape(logits.shape[:-1] + scores.shape[1:])


@dataclass(frozen=True, eq=False, slots=True)
class Branch:
    """One run of the prompt `ids`, changed at `site` from position `start`. With no site, unchanged."""

    ids: Ids
    site: HookSite | None = None
    start: int = 0
    count: int = 1
    donor: Ids | None = None
    """The prompt whose residuals replace `count` positions. The two prompts align from their ends."""
    push: Float[Tensor, " d_model"] | None = None
    """Added to the last token."""


@dataclass(frozen=True, eq=False)
class Trace:
    residuals: Float[Tensor, "site token d_model"]
    """Of the whole prompt, in the model's dtype."""
    losses: Float[Tensor, " text_token"] | None
    """The negative log-probability of each token of the text."""


class TextResiduals(NamedTuple):
    text: Float[Tensor, "site token d_model"]
    """Of the text's own tokens."""
    last: Float[Tensor, "site d_model"]

    @classmethod
    def of(cls, prompt: Prompt, trace: Trace) -> "TextResiduals":
        return cls(trace.residuals[:, prompt.start : prompt.stop], trace.residuals[:, -1])


@dataclass(eq=False)
class KVCache:
    """The keys and values of some unedited tokens, from which a conversation's next reply can start."""

    ids: Ids = ()
    memory: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict[int, tuple[Tensor, Tensor]])

    def first(self, count: int) -> dict[int, tuple[Tensor, Tensor]]:
        return {layer: (keys[:, :, :count], values[:, :, :count]) for layer, (keys, values) in self.memory.items()}


class Decoder(Protocol):
    def __call__(
        self, newest: Int[Tensor, " row"], going_on: Int[Tensor, " row"] | None = None
    ) -> Float[Tensor, "row vocab"]:
        """Takes each row's newest token, at first the last of its prompt, and gives the next token's logits. With
        `going_on`, only those of the last step's rows are left."""
        ...


class Backend(Protocol):
    def trace(
        self, prompts: Sequence[Prompt], sites: Sequence[HookSite], losses: bool, changes: Changes
    ) -> Iterator[tuple[int, Trace]]:
        """Each prompt's index and trace, in any order. `changes` apply to the tokens of the text."""
        ...

    def walk(
        self, prompts: Sequence[Prompt], sites: Sequence[HookSite], kv_cache: KVCache | None = None
    ) -> Iterator[TextResiduals]:
        """In order, for prompts that each begin much as the one before, such as a conversation turn by turn. The first
        starts from `kv_cache`, which is left holding the last, if this backend can do that."""
        ...

    def score(self, groups: Sequence[Sequence[Branch]], metric: Metric) -> Float[Tensor, "branch ..."]:
        """The metric of every branch, in order. A group's branches have prompts in common."""
        ...

    def prefill(self, ids: Ids, kv_cache: KVCache) -> None:
        """Make `kv_cache` hold these tokens, if this backend can start from it."""
        ...

    def decoder(
        self,
        prompts: Sequence[Ids],
        steps: int,
        changes: Changes,
        firsts: Sequence[int] = (),
        kv_cache: KVCache | None = None,
    ) -> Decoder:
        """`changes` apply to each prompt and its reply from the position in `firsts` on."""
        ...


class StopForward(Exception):
    """Raised by a hook to end a forward pass once the last layer of interest is read."""


@contextmanager
def removing(handles: Iterable[RemovableHandle]) -> Iterator[None]:
    """Remove these hooks on the way out, whatever happens, and nobody else's."""
    with ExitStack() as stack:
        for handle in handles:
            stack.callback(handle.remove)
        yield
