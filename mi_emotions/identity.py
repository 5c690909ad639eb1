"""One hash of all that a piece of work depends on, derived from the work itself.

A function stands for its code and for every value that it holds or refers to, so nothing has to be listed by hand. This
package's code is read by `source_code`. A researcher's own code is followed as it is in memory, which also works in a
notebook. A library's code counts by its name and version.
"""

import copyreg
import dis
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import pandas as pd
import torch
import xxhash
from pydantic import BaseModel

from mi_emotions.files import digest, file_digest, tensor_digest
from mi_emotions.source_code import code_digest, library_versions

DATA_FILES = tuple(".csv .tsv .txt .json .jsonl .parquet .xlsx .toml .yaml .npy .npz .pt .pkl .safetensors".split())  # noqa: SIM905
"""A string or path with one of these endings also stands for the content of the file that it names."""
NUMBERS = {int, float, bool, type(None)}
VARIABLE_READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"}


def identity(*things: Any) -> str:
    """A short hash that changes whenever computing with these functions and values could give something else.

    An object that also holds caches or handles says what it stands for with a method `identity_parts`.
    """
    return digest(_Describer().describe(things), library_versions())


def identities(things: Iterable[Any]) -> list[str]:
    """A hash of each thing. Parts that they share are read once."""
    describer = _Describer()
    return [digest(describer.describe(thing)) for thing in things]


class _Describer:
    """Turns any value into JSON that holds no memory address, and so is the same in every process."""

    def __init__(self) -> None:
        self.seen: dict[int, tuple[Any, str]] = {}
        """By `id`. Each object is kept alive here, so that no other can get its `id`."""

    def describe(self, thing: Any) -> Any:
        if type(thing) in NUMBERS:
            return thing
        if isinstance(thing, str):
            return [ascii(thing), _content(thing)]
        if id(thing) not in self.seen:
            self.seen[id(thing)] = thing, "a cycle"
            self.seen[id(thing)] = thing, digest(self._parts(thing))
        return self.seen[id(thing)][1]

    def _each(self, things: Iterable[Any]) -> list[Any]:
        return [self.describe(thing) for thing in things]

    def _parts(self, thing: Any) -> Any:
        match thing:
            case list() | tuple() if set(map(type, thing)) <= NUMBERS:
                return list(thing)
            case list() | tuple():
                return self._each([type(thing), *thing])
            case set() | frozenset():
                return sorted(map(str, self._each(thing)))
            case Mapping():
                return self._each(thing.items())
            case bytes() | bytearray():
                return xxhash.xxh3_128_hexdigest(thing)
            case Path():
                return self.describe(str(thing))
            case torch.Tensor():
                return [str(thing.dtype), list(thing.shape), tensor_digest(thing)]
            case torch.device():
                return thing.type  # the processes of one launch each have their own GPU, and share their work
            case pd.DataFrame():
                return self.describe(thing.to_dict("split"))
            case type():
                return self._class(thing)
            case FunctionType():
                return self._function(thing)
            case MethodType():
                return self._each([thing.__func__, thing.__self__])
            case classmethod() | staticmethod():
                return self.describe(thing.__func__)
            case partial():
                return self._each([thing.func, thing.args, thing.keywords])
            case property():
                return self.describe(thing.fget)
            case cached_property():
                return self.describe(thing.func)
            case ModuleType():
                return [thing.__name__, str(vars(thing).get("__version__"))]
        return self._each([type(thing), _state(thing)])

    def _class(self, kind: type) -> Any:
        if _is_ours(kind.__module__):
            return [kind.__qualname__, _our_code(kind.__module__, kind.__qualname__)]
        # A class that `exec` made claims to be built in, but has methods written in Python.
        is_from_exec = kind.__module__ == "builtins" and FunctionType in map(type, vars(kind).values())
        if _is_a_library(kind.__module__) and not is_from_exec:
            return _library_name(kind.__module__, kind.__qualname__)
        members = {
            name: member
            for name, member in vars(kind).items()
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
        }
        return self._each([kind.__qualname__, kind.__bases__, vars(kind).get("__annotations__"), members])

    def _function(self, function: FunctionType) -> Any:
        module = function.__globals__.get("__name__", "")
        code = function.__code__
        wrapped = self.describe(getattr(function, "__wrapped__", None))
        if not _is_ours(module) and _is_a_library(module):
            return [_library_name(module, code.co_qualname), wrapped]

        enclosed = dict(_enclosed(function))
        defaults = self._each([function.__defaults__, function.__kwdefaults__])
        if _is_ours(module):
            return [code.co_qualname, _our_code(module, code.co_qualname), defaults, self.describe(enclosed)]

        bodies = list(_with_inner_functions(code))
        visible = function.__globals__ | enclosed
        variables = {name: visible[name] for body in bodies for name in _variables_read(body) if name in visible}
        names = [name for body in bodies for name in body.co_names]
        imported = [module for body in bodies for module in _own_imports(body, function.__globals__.get("__package__"))]
        attributes = [value for module in (*variables.values(), *imported) for value in _attributes(module, names, ())]
        constants = [one for body in bodies for one in body.co_consts if not isinstance(one, CodeType)]
        constants = [one for one in constants if not (isinstance(one, str) and one == function.__doc__)]
        bytecode = [(body.co_code, body.co_names, body.co_varnames) for body in bodies]
        files = _joined_files([Path(code.co_filename).parent, *constants, *variables.values(), *attributes])
        return [defaults, files, self._each([bytecode, constants, variables, attributes])]


def _state(thing: Any) -> Any:
    """What an object holds: what it says itself, or its fields, or else whatever pickling it would keep."""
    if hasattr(type(thing), "identity_parts"):
        return thing.identity_parts()
    if is_dataclass(thing):
        return [getattr(thing, field.name, None) for field in fields(thing)]
    if isinstance(thing, BaseModel):
        return dict(thing)
    if callable(thing) and (wrapped := getattr(thing, "__wrapped__", None)):
        return wrapped
    try:
        reducer = copyreg.dispatch_table.get(type(thing))
        reduced = reducer(thing) if reducer else thing.__reduce_ex__(4)
    except Exception:  # a lock or an open file cannot be pickled, and each class refuses in its own way
        return None
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _content(name: str) -> str | None:
    """A hash of the data file that a string names, if it names one."""
    if not name.lower().endswith(DATA_FILES):
        return None
    path = os.path.expanduser(name)  # noqa: PTH111  (`Path` raises on a long text)
    return file_digest(Path(path)) if os.path.isfile(path) else None  # noqa: PTH113


def _joined_files(values: Sequence[Any]) -> list[str]:
    """A hash of each data file that is named by one of these values, within a folder that another of them names."""
    names = [os.fspath(value) for value in values if isinstance(value, str | Path)]
    files = [name for name in names if name.lower().endswith(DATA_FILES)]
    joined = (_content(f"{folder}{os.sep}{file}") for folder in names for file in files)
    return [content for content in joined if content]


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "mi_emotions"


def _our_code(module: str, qualified_name: str) -> str:
    outermost = qualified_name.partition(".")[0].partition("[")[0]
    return code_digest(module, outermost)


def _is_a_library(module: str) -> bool:
    """Whether a module is installed, or comes with Python. A script, a notebook and a file beside them are neither."""
    package = module.partition(".")[0]
    if package == "__main__":
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return _is_installed(file) if file else package in sys.stdlib_module_names


def _is_installed(file: str) -> bool:
    path = Path(file)
    return path.is_relative_to(sysconfig.get_path("stdlib")) or bool({"site-packages", "dist-packages"} & {*path.parts})


def _library_name(module: str, qualified_name: str) -> list[str]:
    package = sys.modules.get(module.partition(".")[0])
    return [module, qualified_name, str(getattr(package, "__dict__", {}).get("__version__"))]


def _enclosed(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The variables of the enclosing function that it uses, and that have a value by now."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue


def _with_inner_functions(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_functions(constant)


def _variables_read(code: CodeType) -> Iterator[str]:
    """The outer variables that the code reads. A list that it only appends to is an output, and no input."""
    for instruction, following in pairwise(dis.get_instructions(code)):
        if instruction.opname in VARIABLE_READS and following.argval != "append":
            yield instruction.argval


def _own_imports(code: CodeType, package: str | None) -> Iterator[ModuleType]:
    """The modules that the code imports as it runs, leaving out libraries. They are imported now, to be followed."""
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for level, instruction in zip(instructions, instructions[2:], strict=False):
        if instruction.opname != "IMPORT_NAME":
            continue
        name = "." * level.argval + instruction.argval
        with suppress(ImportError, ValueError):  # the code may never get as far as that import
            top = None if level.argval else find_spec(name.partition(".")[0])
            if top is None or _is_ours(name) or not (top.origin and _is_installed(top.origin)):
                yield import_module(name, package)


def _attributes(module: Any, names: list[str], outer: tuple[Any, ...]) -> Iterator[Any]:
    """What code that mentions these names could take from a module of ours or of the researcher's."""
    if not isinstance(module, ModuleType) or module in outer:
        return
    if _is_ours(module.__name__) or not _is_a_library(module.__name__):
        for name in names:
            if not name.startswith("__") and (value := getattr(module, name, None)) is not None:
                yield value
                yield from _attributes(value, names, (*outer, module))
