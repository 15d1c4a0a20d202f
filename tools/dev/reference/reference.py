"""Writes the rule reference from the docstrings. Python's parser can read Starlark."""

import ast
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

PAGE = Path("docs/reference/rules.md")
_PUBLIC_FILES = ("defs.bzl", "repositories.bzl", "extensions.bzl", "providers.bzl", "backend.bzl")
_START = """\
<!-- From the doc strings under rules/. `tools/bazel run //tools/dev/reference` writes it again. -->

# Rule reference
"""


def page(root: Path) -> str:
    index, sections = [], []
    for file in _PUBLIC_FILES:
        found = dict(_public(root, root / "rules" / file))
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in found)
        index.append(f"- From `@rules_torch_export//rules:{file}`: {links}")
        sections += [f"## {name}\n\n{text}" for name, text in found.items()]
    return "\n\n".join([_START.rstrip(), "\n".join(index), *sections]) + "\n"


def _definitions(path: Path) -> dict[str, ast.AST]:
    found: dict[str, ast.AST] = {}
    for statement in ast.parse(path.read_bytes()).body:
        match statement:
            case ast.FunctionDef(name=name):
                found[name] = statement
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                found[name] = value
            case ast.Expr(value=ast.Call(func=ast.Name(id="load")) as load):
                found |= {each.arg: load for each in load.keywords if each.arg}
    return found


def _public(root: Path, path: Path) -> Iterator[tuple[str, str]]:
    scope = _definitions(path)
    for name, node in scope.items():
        if name.startswith("_") or name.isupper():
            continue
        if isinstance(node, ast.Name):  # The file only re-exports it.
            load = scope[node.id]
            assert isinstance(load, ast.Call)
            label = ast.literal_eval(load.args[0])
            node = _definitions(root / label.removeprefix("//").replace(":", "/"))[name]
        yield name, _of_macro(node) if isinstance(node, ast.FunctionDef) else _of_call(node, scope)


def _of_macro(macro: ast.FunctionDef) -> str:
    summary, _, listed = (ast.get_docstring(macro) or "").partition("\n\nArgs:\n")
    listed = listed.partition("\n\nReturns:")[0]
    meanings = dict(re.findall(r"^    (\S+): (.*(?:\n     +.*)*)", listed, re.MULTILINE))
    names = [each.arg for each in macro.args.args]
    defaults = list(map(_code, macro.args.defaults))
    defaults[:0] = ["required"] * (len(names) - len(defaults))
    names += [each.arg for each in macro.args.kwonlyargs]
    defaults += [_code(each) if each else "required" for each in macro.args.kw_defaults]
    rows = [[f"`{x}`", default, meanings[x]] for x, default in zip(names, defaults, strict=True)]
    if macro.args.kwarg:
        rows.append(["others", "", meanings[f"**{macro.args.kwarg.arg}"]])
    return f"{summary}\n\n{_table(['Attribute', 'Default', 'Meaning'], rows)}"


def _of_call(call: ast.AST, scope: Mapping[str, ast.AST]) -> str:
    """Documents a rule, a repository rule, a module extension, its tag or a provider."""
    given = _keywords(call)
    parts = [ast.literal_eval(given["doc"]).strip()]
    if "fields" in given:
        rows = [[f"`{name}`", text] for name, text in ast.literal_eval(given["fields"]).items()]
        parts.append(_table(["Field", "Meaning"], rows))
    if "attrs" in given:
        attributes = {name: _keywords(each) for name, each in _entries(given["attrs"]).items()}
        rows = [
            [f"`{name}`", "required" if "mandatory" in each else "", ast.literal_eval(each["doc"])]
            for name, each in attributes.items()
        ]
        parts.append(_table(["Attribute", "Default", "Meaning"], rows))
    for name, tag in _entries(given["tag_classes"]).items() if "tag_classes" in given else ():
        parts.append(f"### Tag `{name}`\n\n{_of_call(scope[ast.unparse(tag)], scope)}")
    return "\n\n".join(parts)


def _keywords(call: ast.AST) -> dict[str, ast.expr]:
    assert isinstance(call, ast.Call)
    return {each.arg: each.value for each in call.keywords if each.arg}


def _entries(node: ast.expr) -> dict[str, ast.expr]:
    """Returns a dict's entries. In `SHARED | {...}` it skips the shared ones, which are private."""
    literal = node.right if isinstance(node, ast.BinOp) else node
    assert isinstance(literal, ast.Dict)
    pairs = zip(literal.keys, literal.values, strict=True)
    return {ast.literal_eval(key): value for key, value in pairs if key}


def _code(node: ast.expr) -> str:
    return "`" + ast.unparse(node).replace("'", '"') + "`"


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(' '.join(x.split()) for x in cells)} |" for cells in lines)


if __name__ == "__main__":
    workspace = Path(os.environ.get("BUILD_WORKSPACE_DIRECTORY", ""))
    (workspace / PAGE).write_text(page(workspace), encoding="utf-8")
