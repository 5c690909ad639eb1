"""Progress on standard error, from the command line, Python and notebooks. `TQDM_DISABLE=1` silences the bars."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from time import monotonic
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
Listener = Callable[[str, int, int], None]
"""A function that is called before each step with the label, the number of steps done, and the number of all steps."""

LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)
"""The listener that takes the place of the progress bars, if one is set."""

QUIET_SECONDS = 1
"""How long work runs before its progress is shown."""
SECONDS_BETWEEN_LINES = 30
"""The least time between two lines of progress in a log file."""


def _is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """Print a line on standard error. In a launch of several processes, only the first prints."""
    if _is_main_process():
        print(text, file=sys.stderr, flush=True)


def track(steps: Sequence[T], label: str) -> Iterable[T]:
    """Iterate over the steps and show the progress: to the listener, as a bar, or as lines in a log file.

    An empty label shows nothing. Work that ends within a second shows no bar and no line.
    """
    if not label or not _is_main_process():
        return steps
    listener = LISTENER.get()
    if listener is not None:
        return _reported(steps, label, listener)
    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    if is_watched:
        return tqdm(steps, label, leave=False, delay=QUIET_SECONDS, unit="step")
    return _logged(steps, label)


def _reported(steps: Sequence[T], label: str, listener: Listener) -> Iterator[T]:
    """Yield the steps, and call the listener before each."""
    for done, step in enumerate(steps):
        listener(label, done, len(steps))
        yield step


def _logged(steps: Sequence[T], label: str) -> Iterator[T]:
    """Yield the steps, and print the progress as whole lines, which suit a log file."""
    next_line_due = monotonic() + QUIET_SECONDS
    for done, step in enumerate(steps):
        if monotonic() > next_line_due:
            say(f"{label}: {done} of {len(steps)}")
            next_line_due = monotonic() + SECONDS_BETWEEN_LINES
        yield step
