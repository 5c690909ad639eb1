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

DATA_FILES = (
    ".csv",
    ".tsv",
    ".txt",
    ".json",
    ".jsonl",
    ".parquet",
    ".xlsx",
    ".toml",
    ".yaml",
    ".npy",
    ".npz",
    ".pt",
    ".pkl",
    ".safetensors",
)
"""A string or path with one of these endings also stands for the content of the file that it names."""
NUMBERS = {int, float, bool, type(None)}
"""The types whose values are their own description."""
VARIABLE_READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"}
"""The bytecode instructions that read a global or enclosed variable."""
PICKLE_PROTOCOL = 4


def identity(*things: Any) -> str:
    """Return a short hash that changes whenever computing with these functions and values could give something else.

    An object that also holds caches or handles says what it stands for with a method `identity_parts`.
    """
    return digest(_Describer().describe(things), library_versions())


def identities(things: Iterable[Any]) -> list[str]:
    """Return a hash of each thing. Parts that they share are read once."""
    describer = _Describer()
    return [digest(describer.describe(thing)) for thing in things]


class _Describer:
    """Turns any value into JSON that holds no memory address, and so is the same in every process."""

    def __init__(self) -> None:
        self.descriptions: dict[int, str] = {}
        """The description of each object that has been met, by its `id`."""
        self.kept_alive: list[Any] = []
        """Those objects themselves, so that no other can get the `id` of one."""

    def describe(self, thing: Any) -> Any:
        """Return a number as it is, a string with the hash of any data file it names, and anything else as a hash."""
        if type(thing) in NUMBERS:
            return thing
        if isinstance(thing, str):
            return [ascii(thing), _data_file_digest(thing)]
        if id(thing) not in self.descriptions:
            self.kept_alive.append(thing)
            self.descriptions[id(thing)] = "a cycle"  # for any of its parts that refers back to it
            self.descriptions[id(thing)] = digest(self._parts(thing))
        return self.descriptions[id(thing)]

    def _each(self, things: Iterable[Any]) -> list[Any]:
        return [self.describe(thing) for thing in things]

    def _parts(self, thing: Any) -> Any:
        """Return the JSON from which an object's hash is taken, which depends on its kind."""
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
        """Describe a class of ours by its source, a library's by its name, and a researcher's by its members."""
        if _is_ours(kind.__module__):
            return [kind.__qualname__, _our_code(kind.__module__, kind.__qualname__)]
        # A class that `exec` made claims to be built in, but has methods written in Python.
        has_python_methods = any(
            isinstance(member, FunctionType | classmethod | property) for member in vars(kind).values()
        )
        is_from_exec = kind.__module__ == "builtins" and has_python_methods
        if _is_a_library(kind.__module__) and not is_from_exec:
            return _library_name(kind.__module__, kind.__qualname__)
        members = {
            name: member
            for name, member in vars(kind).items()
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
        }
        return self._each([kind.__qualname__, kind.__bases__, vars(kind).get("__annotations__"), members])

    def _function(self, function: FunctionType) -> Any:
        """Describe a library's function by its name, one of ours by its source, and a researcher's by its bytecode.

        The last two also stand for their defaults and for the variables that they enclose.
        """
        module = function.__globals__.get("__name__", "")
        code = function.__code__
        wrapped = self.describe(getattr(function, "__wrapped__", None))
        if not _is_ours(module) and _is_a_library(module):
            return [_library_name(module, code.co_qualname), wrapped]

        enclosed = dict(_enclosed(function))
        defaults = self._each([function.__defaults__, function.__kwdefaults__])
        if _is_ours(module):
            return [code.co_qualname, _our_code(module, code.co_qualname), defaults, self.describe(enclosed)]
        return self._researchers_function(function, enclosed, defaults)

    def _researchers_function(self, function: FunctionType, enclosed: dict[str, Any], defaults: list[Any]) -> Any:
        """Describe a function by its bytecode, and by every constant, variable and data file that it could read."""
        code = function.__code__
        bodies = list(_with_inner_functions(code))
        variables = _outer_variables(bodies, function.__globals__ | enclosed)

        package = function.__globals__.get("__package__")
        imported = [module for body in bodies for module in _non_library_imports(body, package)]
        mentioned_names = [name for body in bodies for name in body.co_names]
        attributes: list[Any] = []
        for possible_module in (*variables.values(), *imported):
            attributes.extend(_module_attributes(possible_module, mentioned_names, ()))

        constants = _constants(bodies, function.__doc__)
        bytecode = [(body.co_code, body.co_names, body.co_varnames) for body in bodies]
        script_folder = Path(code.co_filename).parent
        files = _joined_file_digests([script_folder, *constants, *variables.values(), *attributes])
        return [defaults, files, self._each([bytecode, constants, variables, attributes])]


def _state(thing: Any) -> Any:
    """Return what an object holds: its `identity_parts`, its fields, what it wraps, or what pickling it would keep."""
    if hasattr(type(thing), "identity_parts"):
        return thing.identity_parts()
    if is_dataclass(thing):
        return [getattr(thing, field.name, None) for field in fields(thing)]
    if isinstance(thing, BaseModel):
        return dict(thing)
    if callable(thing):
        wrapped = getattr(thing, "__wrapped__", None)
        if wrapped:
            return wrapped
    try:
        reducer = copyreg.dispatch_table.get(type(thing))
        reduced = reducer(thing) if reducer else thing.__reduce_ex__(PICKLE_PROTOCOL)
    except Exception:  # a lock or an open file cannot be pickled, and each class refuses in its own way
        return None
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _data_file_digest(name: str) -> str | None:
    """Return a hash of the data file that a string names, if it names one."""
    if not name.lower().endswith(DATA_FILES):
        return None
    path = os.path.expanduser(name)  # noqa: PTH111  (`Path` raises on a long text)
    return file_digest(Path(path)) if os.path.isfile(path) else None  # noqa: PTH113


def _joined_file_digests(values: Sequence[Any]) -> list[str]:
    """Return a hash of each data file that one of these values names, within a folder that another of them names."""
    names = [os.fspath(value) for value in values if isinstance(value, str | Path)]
    files = [name for name in names if name.lower().endswith(DATA_FILES)]
    hashes = []
    for folder in names:
        for file in files:
            file_hash = _data_file_digest(f"{folder}{os.sep}{file}")
            if file_hash:
                hashes.append(file_hash)
    return hashes


def _top_package(module: str) -> str:
    package, _, _ = module.partition(".")
    return package


def _is_ours(module: str) -> bool:
    return _top_package(module) == "mi_emotions"


def _our_code(module: str, qualified_name: str) -> str:
    """Return the `code_digest` of the top-level definition that a function or class of ours is, or lies within."""
    outermost, _, _ = qualified_name.partition(".")
    without_type_arguments, _, _ = outermost.partition("[")
    return code_digest(module, without_type_arguments)


def _is_a_library(module: str) -> bool:
    """Whether a module is installed, or comes with Python. A script, a notebook and a file beside them are neither."""
    package = _top_package(module)
    if package == "__main__":
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return _is_installed(file) if file else package in sys.stdlib_module_names


def _is_installed(file: str) -> bool:
    """Whether a file lies in Python's standard library or in a folder of installed packages."""
    path = Path(file)
    if path.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    return "site-packages" in path.parts or "dist-packages" in path.parts


def _library_name(module: str, qualified_name: str) -> list[str]:
    """Describe a library's function or class by its full name and the library's version."""
    package = sys.modules.get(_top_package(module))
    version = getattr(package, "__dict__", {}).get("__version__")
    return [module, qualified_name, str(version)]


def _enclosed(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each variable of an enclosing function that this one uses, if it has a value yet."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue


def _with_inner_functions(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and then that of every function that is defined within it, at any depth."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_functions(constant)


def _constants(bodies: Sequence[CodeType], docstring: str | None) -> list[Any]:
    """Return the constants in a function's code, apart from its docstring and its inner functions."""
    constants = []
    for body in bodies:
        for constant in body.co_consts:
            is_docstring = isinstance(constant, str) and constant == docstring
            if not is_docstring and not isinstance(constant, CodeType):
                constants.append(constant)
    return constants


def _outer_variables(bodies: Sequence[CodeType], visible: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the `visible` variables that a function's code reads, by name."""
    names = [name for body in bodies for name in _variables_read(body)]
    return {name: visible[name] for name in names if name in visible}


def _variables_read(code: CodeType) -> Iterator[str]:
    """Yield the outer variables that the code reads. A list that it only appends to is an output, and is left out."""
    for instruction, following in pairwise(dis.get_instructions(code)):
        if instruction.opname in VARIABLE_READS and following.argval != "append":
            yield instruction.argval


def _non_library_imports(code: CodeType, package: str | None) -> Iterator[ModuleType]:
    """Yield the modules that the code imports as it runs, apart from libraries. They are imported now, to be read."""
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    # Two instructions before an import, Python loads its level: the number of dots that begin a relative import.
    for load_level, instruction in zip(instructions, instructions[2:], strict=False):
        if instruction.opname != "IMPORT_NAME":
            continue
        level = load_level.argval
        name = "." * level + instruction.argval
        with suppress(ImportError, ValueError):  # the code may never get as far as that import
            if level > 0 or not _would_import_a_library(name):
                yield import_module(name, package)


def _would_import_a_library(module: str) -> bool:
    """Whether an absolute import would find an installed package other than this one. Nothing is imported."""
    spec = find_spec(_top_package(module))
    if spec is None or _is_ours(module) or not spec.origin:
        return False
    return _is_installed(spec.origin)


def _module_attributes(module: Any, names: list[str], outer_modules: tuple[ModuleType, ...]) -> Iterator[Any]:
    """Yield what code that mentions these names could take from a module of ours or of the researcher's.

    The modules within it are followed too, and `outer_modules` are those that led here. Nothing is yielded for a
    library, or for a value that is no module.
    """
    if not isinstance(module, ModuleType) or module in outer_modules:
        return
    if not _is_ours(module.__name__) and _is_a_library(module.__name__):
        return
    for name in names:
        if name.startswith("__"):
            continue
        value = getattr(module, name, None)
        if value is not None:
            yield value
            yield from _module_attributes(value, names, (*outer_modules, module))
