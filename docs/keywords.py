"""Write `mi_emotions/experiments/keywords.py` from the settings, so that each is declared once and editors still
complete it."""

import json
import textwrap
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator

from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.study import Study

HEADER = '''"""The keywords of the experiments' functions, for editors and type checkers.

`make docs` writes this file from the settings' own declarations. Change those, and not this.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict
'''
NO_KEYWORDS = {"model", "out", "experiments", "sae"}
"""These are for the command line, or are arguments of the function itself."""
WITHOUT_A_STUDY = {
    "effect": ["seed"],
    "geometry": ["seed", "columns"],
    "concept": ["seed", "columns"],
    "scan": ["columns"],
}
"""The few top-level settings of the functions that take no study."""


def as_source(annotation):
    """The type that a caller may pass for a field with this annotation."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return as_source(arguments[0])
    if origin is Literal:
        return f"Literal[{', '.join(map(json.dumps, arguments))}]"
    if origin in (Union, UnionType):
        return " | ".join(map(as_source, arguments))
    if origin is list:
        return f"Sequence[{as_source(arguments[0])}]"
    if origin is tuple:
        return f"tuple[{', '.join(map(as_source, arguments))}]"
    if annotation is NoneType:
        return "None"
    return annotation.__name__ if annotation in (bool, int, float, str) else "Mapping[str, Any]"


def keyword(name, field):
    is_converted = any(isinstance(mark, BeforeValidator) for mark in field.metadata)  # from a path or a table, say
    docstring = textwrap.fill(
        f'"""{" ".join(field.description.split())}"""', 120, initial_indent="    ", subsequent_indent="    "
    )
    return f"    {name}: {'Any' if is_converted else as_source(field.annotation)}\n{docstring}\n"


def typed_dict(name, base, fields):
    keywords = "".join(keyword(key, field) for key, field in fields.items() if key not in NO_KEYWORDS)
    return f"\n\nclass {name}Keywords({base}, total=False):\n{keywords}"


def module():
    classes = [typed_dict("Study", "TypedDict", Study.model_fields)]
    for name, experiment in EXPERIMENTS.items():
        fields = experiment.settings.model_fields
        if name in WITHOUT_A_STUDY:
            shared = {key: Study.model_fields[key] for key in WITHOUT_A_STUDY[name]}
            classes.append(typed_dict(name.title(), "TypedDict", fields | shared))
        elif experiment.is_built_in and fields:
            classes.append(typed_dict(name.title(), "StudyKeywords", fields))
    return HEADER + "".join(classes)
