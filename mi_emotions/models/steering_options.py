"""The options of `Model.steer`, which explains each value. They are settings too, so this module imports no torch."""

from typing import Literal

Way = Literal["add", "rotate", "set", "cap"]
"""How the residual stream is moved along the direction."""
Where = Literal["reply", "all", "system", "user", "assistant", "reasoning", "tool_call", "tool"] | tuple[int, int]
"""Which tokens are steered. A pair is the start and the stop of a range of positions."""
Unit = Literal["sigma", "norm"]
"""The length that a strength of 1 stands for."""
