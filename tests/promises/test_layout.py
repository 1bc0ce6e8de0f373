"""Rules of the package's layout that import-linter cannot see."""

import ast
import functools
import re

from paths import ROOT

PACKAGE = ROOT / "autotune"
SYSTEM_CALLS = {"ctypes.CDLL", "ctypes.cdll", "ctypes.PyDLL"}
TYPE_NAME = re.compile(r"_?[A-Z]\w*[a-z]\w*")  # CamelCase, which no constant is


@functools.cache
def modules():
    return {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def type_names(tree):
    """A module's classes and aliases. A type variable means nothing outside its signature."""
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            if TYPE_NAME.fullmatch(target) and not ast.unparse(node.value).startswith(("TypeVar(", "ParamSpec(")):
                yield target


def test_only_system_loads_c_libraries():
    users = {path for path, tree in modules().items() if SYSTEM_CALLS.intersection(dotted_names(tree))}
    assert {path.partition("/")[0] for path in users} == {"system"}, users


def test_nothing_forks():
    assert not [path for path, tree in modules().items() if {"os.fork", "os.forkpty"}.intersection(dotted_names(tree))]


def test_no_type_name_is_defined_twice():
    homes = {}
    for path, tree in modules().items():
        for name in type_names(tree):
            homes.setdefault(name.lstrip("_"), []).append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
