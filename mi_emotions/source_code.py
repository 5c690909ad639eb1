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
"""A module, and a name at its top level."""
UNNAMED = ""
"""The name under which a module's statements that define nothing are kept."""

BUNDLED_FOLDER: Name = ("mi_emotions.data.builtin", "FOLDER")
"""Code that reaches this constant is taken to open bundled files."""


def _module_name(file: Path) -> str:
    parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


SOURCES = {_module_name(file): file.read_bytes() for file in sorted(PACKAGE.rglob("*.py"))}
"""The source of each module. It is read on import, so that an edit during a run is not taken for the code that ran."""


@cache
def library_versions() -> dict[str, str]:
    """Return the versions of the libraries that do the arithmetic."""
    return {name: version(name) for name in LIBRARIES}


def package_digest() -> str:
    """Return a hash of every file of the package. It is quick, and changes whenever any `code_digest` could."""
    others = [file for file in sorted(PACKAGE.rglob("*.*")) if file.suffix not in (".py", ".pyc")]
    return digest(list(SOURCES.values()), file_digest(*others))


def code_digest(module: str, name: str) -> str:
    """Return a hash of a top-level definition of this package, of all that it reaches, and of the files it opens.

    A bundled file or folder counts as opened if its name is a string literal in the code that is reached.
    """
    code_hash, literals = _reached_from((module, name))
    files = _bundled_files_named(literals)
    return digest(code_hash, file_digest(*files)) if files else code_hash


def _bundled_files_named(literals: set[str]) -> list[Path]:
    """Return the bundled files that have one of these names, or that lie directly in a folder that has one."""
    if not literals:
        return []
    paths: list[Path] = []
    for path in sorted(BUNDLED.iterdir()):
        if path.name in literals:
            paths.append(path)
            paths.extend(sorted(path.glob("*")))
    return [path for path in paths if path.is_file()]


@cache
def _reached_from(start: Name) -> tuple[str, set[str]]:
    """Return the hash of the code that a definition reaches, and its string literals if it opens bundled files."""
    reached: dict[Name, Definition] = {}
    waiting = [start]
    while waiting:
        name = waiting.pop()
        module, _ = name
        if name in reached or not _is_followed(module):
            continue
        reached[name] = _definition(name)
        waiting.append((module, UNNAMED))
        waiting.extend(reached[name].mentions)

    syntax_hashes = [(name, definition.syntax) for name, definition in reached.items() if definition.syntax]
    code_hash = digest(sorted(syntax_hashes))
    if BUNDLED_FOLDER not in reached:
        return code_hash, set()
    return code_hash, {literal for definition in reached.values() for literal in definition.literals}


def _is_followed(module: str) -> bool:
    """Whether a module belongs to this package, and is not one that only draws or prints."""
    return module in SOURCES and TELLING_MODULES.isdisjoint(module.split("."))


@dataclass(frozen=True)
class Definition:
    """What the source says of one top-level name."""

    syntax: str
    """A hash of its syntax tree. It is empty for a name that the module does not define, such as a local variable."""
    mentions: set[Name]
    """The names that it refers to, some of which may be defined nowhere."""
    literals: set[str]
    """Its string literals."""


@cache
def _definition(name: Name) -> Definition:
    """Read all the top-level statements that define a name."""
    module, identifier = name
    reader = _SyntaxReader(module)
    for statement in _statements(module).get(identifier, []):
        reader.read(statement)
    syntax = digest(reader.words) if reader.words else ""
    return Definition(syntax, reader.mentions, reader.literals)


@cache
def _statements(module: str) -> dict[str, list[ast.stmt]]:
    """Return a module's top-level statements, by the name that each defines.

    An import of several names is split into one for each, and imports under `TYPE_CHECKING` count like any others.
    """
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
                by_name[UNNAMED].append(statement)
    return by_name


class _SyntaxReader:
    """Flattens syntax trees to words, and notes the names and the string literals in them."""

    def __init__(self, module: str) -> None:
        self.module = module
        self.words: list[str] = []
        self.mentions: set[Name] = set()
        self.literals: set[str] = set()
        self.local_imports: dict[str, list[ast.stmt]] = {}
        """The `from` imports that have been read so far, such as those within a function, by the name each binds."""

    def read(self, node: ast.AST, is_message: bool = False) -> None:
        """Add a node and all below it to `words`, leaving out whatever only tells the user something.

        That is docstrings, `__repr__`, what a `raise` raises, and messages. `is_message` says that the node is an
        argument of one of the `TELLING_CALLS`.
        """
        match node:
            case ast.Name(id=name):
                self.mentions.add((self.module, name))
            case ast.Attribute(value=ast.Name(id=name), attr=attribute):
                self.mentions.add((self._imported_as(name), attribute))
            case ast.Constant(value=str()) | ast.JoinedStr() if is_message:
                return
            case ast.Constant(value=str(text)):
                self.literals.add(text)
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

        children_are_messages = is_message and isinstance(node, ast.Call)
        self.words.append(type(node).__name__)
        for field, value in ast.iter_fields(node):
            children = value if isinstance(value, list) else [value]
            for child in children:
                if isinstance(child, ast.AST):
                    self.words.append(field)
                    self.read(child, children_are_messages)
                elif child is not None:
                    self.words.append(ascii(child))
        self.words.append(")")

    def _imported_as(self, name: str) -> str:
        """Return the full name of the module that goes by this name here, or else a text that names no module."""
        statements = self.local_imports.get(name)
        if statements is None:
            statements = _statements(self.module).get(name)
        match statements:
            case [ast.ImportFrom(module=origin, names=[alias]), *_]:
                return f"{origin}.{alias.name}"
        return ""
