"""Which of this package's code and bundled files a function depends on, found by reading the source.

From one top-level definition, each name that it mentions leads to another, and a class counts as a whole. Whatever only
tells the user something is left out: comments, docstrings, the text of errors and warnings, and the code that draws
reports. So a hash of what is reached changes whenever the numbers could, and stays when only a plot or a message does.
"""

import ast
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

from mi_emotions.files import digest, file_digest

PACKAGE = Path(__file__).parent
BUNDLED = PACKAGE / "data" / "bundled"
LIBRARIES = (
    "torch",
    "transformers",
    "tokenizers",
    "peft",
    "transformer-lens",
    "sae-lens",
    "numpy",
    "scipy",
    "scikit-learn",
)

TELLING_MODULES = {"report", "progress"}
"""Modules and packages with these names draw or print, and compute nothing that is stored."""
TELLING_CALLS = {"expect", "blaming", "warning", "say", "track", "require_room", "require_same", "require_own"}
"""The text in the arguments of these functions is a message."""

Name = tuple[str, str]
"""A module, and a name at its top level. The empty name stands for its statements that define nothing."""

BUNDLED_FOLDER: Name = ("mi_emotions.data.builtin", "FOLDER")


def _module_name(file: Path) -> str:
    parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


SOURCES = {_module_name(file): file.read_bytes() for file in sorted(PACKAGE.rglob("*.py"))}
"""Read on import, so that a file that is edited during a run is not taken for the code that ran."""


@cache
def library_versions() -> dict[str, str]:
    """The versions of the libraries that do the arithmetic."""
    return {name: version(name) for name in LIBRARIES}


def package_digest() -> str:
    """A hash of every file of the package, which is quick, and changes whenever any `code_digest` could."""
    others = [file for file in sorted(PACKAGE.rglob("*.*")) if file.suffix not in (".py", ".pyc")]
    return digest(list(SOURCES.values()), file_digest(*others))


def code_digest(module: str, name: str) -> str:
    """A hash of a top-level definition of this package, of all that it reaches, and of the bundled files it names."""
    code, texts = _reached_from((module, name))
    bundled = [path for path in sorted(BUNDLED.iterdir()) if path.name in texts] if texts else []
    files = [file for path in bundled for file in (path, *sorted(path.glob("*"))) if file.is_file()]
    return digest(code, file_digest(*files)) if files else code


@cache
def _reached_from(start: Name) -> tuple[str, set[str]]:
    """The hash of the code that a definition reaches, and its string literals if it opens bundled files."""
    reached: dict[Name, Definition] = {}
    waiting = [start]
    while waiting:
        name = waiting.pop()
        module = name[0]
        if name in reached or module not in SOURCES or TELLING_MODULES & set(module.split(".")):
            continue
        reached[name] = _definition(name)
        waiting.append((module, ""))
        waiting.extend(reached[name].mentions)

    code = digest(sorted((name, found.syntax) for name, found in reached.items() if found.syntax))
    if BUNDLED_FOLDER not in reached:
        return code, set()
    return code, {text for found in reached.values() for text in found.texts}


@dataclass(frozen=True)
class Definition:
    syntax: str
    """A hash of its syntax tree. It is empty for a name that the module does not define, such as a local variable."""
    mentions: set[Name]
    texts: set[str]
    """Its string literals."""


@cache
def _definition(name: Name) -> Definition:
    module, own_name = name
    reader = _SyntaxReader(module)
    for statement in _statements(module).get(own_name, []):
        reader.read(statement)
    syntax = digest(reader.words) if reader.words else ""
    return Definition(syntax, reader.mentions, reader.texts)


@cache
def _statements(module: str) -> dict[str, list[ast.stmt]]:
    """A module's top-level statements, by the name that each defines."""
    by_name: dict[str, list[ast.stmt]] = defaultdict(list)
    waiting = ast.parse(SOURCES[module]).body
    for statement in waiting:
        match statement:
            case ast.If(test=ast.Name(id="TYPE_CHECKING"), body=imports):
                waiting.extend(imports)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                by_name[name].append(statement)
            case ast.Assign(targets=[ast.Name() | ast.Tuple() as target]):
                for node in ast.walk(target):
                    if isinstance(node, ast.Name):
                        by_name[node.id].append(statement)
            case ast.ImportFrom(module=origin, names=aliases):
                for alias in aliases:
                    by_name[alias.asname or alias.name].append(ast.ImportFrom(origin, [alias], 0))
            case ast.Import(names=aliases):
                for alias in aliases:
                    by_name[alias.asname or alias.name].append(ast.Import([alias]))
            case _:
                by_name[""].append(statement)
    return by_name


class _SyntaxReader:
    """Flattens syntax trees to words, and notes the names and the string literals in them."""

    def __init__(self, module: str) -> None:
        self.module = module
        self.words: list[str] = []
        self.mentions: set[Name] = set()
        self.texts: set[str] = set()
        self.local_imports: dict[str, list[ast.stmt]] = {}

    def read(self, node: ast.AST, is_message: bool = False) -> None:
        match node:
            case ast.Name(id=name):
                self.mentions.add((self.module, name))
            case ast.Attribute(value=ast.Name(id=name), attr=attribute):
                self.mentions.add((self._imported_as(name), attribute))
            case ast.Constant(value=str()) | ast.JoinedStr() if is_message:
                return
            case ast.Constant(value=str(text)):
                self.texts.add(text)
            case ast.Expr(value=ast.Constant()) | ast.FunctionDef(name="__repr__"):
                return
            case ast.Raise():
                self.words.append("Raise")
                return
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called)):
                is_message = called in TELLING_CALLS
            case ast.ImportFrom(module=str(origin), names=aliases):
                for alias in aliases:
                    self.mentions.add((origin, alias.name))
                    self.local_imports[alias.asname or alias.name] = [ast.ImportFrom(origin, [alias], 0)]

        self.words.append(type(node).__name__)
        for field, value in ast.iter_fields(node):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    self.words.append(field)
                    self.read(child, is_message and isinstance(node, ast.Call))
                elif child is not None:
                    self.words.append(ascii(child))
        self.words.append(")")

    def _imported_as(self, name: str) -> str:
        """The full name of the module that goes by this name here. For anything else it is no module's name."""
        match self.local_imports.get(name) or _statements(self.module).get(name):
            case [ast.ImportFrom(module=origin, names=[alias]), *_]:
                return f"{origin}.{alias.name}"
        return ""
