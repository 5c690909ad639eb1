"""Progress bars for long steps. Silent unless the command line turns them on."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import rich.progress
from rich.console import Console

T = TypeVar("T")

console = Console(stderr=True, quiet=True, markup=False, highlight=False, soft_wrap=True)


def track(steps: Sequence[T], label: str) -> Iterable[T]:
    if console.quiet or not steps or not label:
        return steps
    if not console.is_terminal:
        console.print(f"{label} ...")
        return steps
    return rich.progress.track(steps, label, console=console, refresh_per_second=2)
