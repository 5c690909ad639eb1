"""Progress on standard error, from the command line, Python and notebooks. `TQDM_DISABLE=1` silences the bars."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from time import monotonic
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
LISTENER: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("listener", default=None)
"""Takes the place of the bars: it is told the label, the steps that are done, and their number."""


def _speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if _speaks():
        print(text, file=sys.stderr, flush=True)


def track(steps: Sequence[T], label: str) -> Iterable[T]:
    """Work that ends within a second shows nothing."""
    if not (label and _speaks()):
        return steps
    if tell := LISTENER.get():
        return (tell(label, done, len(steps)) or step for done, step in enumerate(steps))
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(steps, label, leave=False, delay=1, unit="step") if is_watched else _logged(steps, label)


def _logged(steps: Sequence[T], label: str) -> Iterator[T]:
    """A log file gets whole lines, at most one in half a minute."""
    due = monotonic() + 1
    for done, step in enumerate(steps):
        if monotonic() > due:
            say(f"{label}: {done} of {len(steps)}")
            due = monotonic() + 30
        yield step
