"""The options of `Model.steer`. They are settings too, so this imports no torch."""

from typing import Literal

Way = Literal["add", "rotate", "set", "cap"]
Where = Literal["reply", "all", "system", "user", "assistant"] | tuple[int, int]
Unit = Literal["sigma", "norm"]
