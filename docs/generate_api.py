"""Writes api.md from the signatures and docstrings of the public API.

Run `python docs/generate_api.py` after changing them; a test checks that the page is current.
"""

import ast
import inspect
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import qulymph

PAGE_PATH = Path(__file__).with_name("api.md")
_MAX_LINE_LENGTH = 100
_HEADER = """# API reference

Generated from the docstrings by `python docs/generate_api.py`. [Python](python.md) shows how the
calls fit together."""


def _format_signature(function: ast.FunctionDef, name: str, is_method: bool = False) -> str:
    """Return a code block with the signature, on one line if it fits."""
    arguments = function.args

    def format_parameter(parameter: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(parameter) + (f" = {ast.unparse(default)}" if default else "")

    positional = zip_longest(arguments.args[::-1], arguments.defaults[::-1])
    parameters = [format_parameter(*pair) for pair in positional][::-1][is_method:]
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append(f"*{ast.unparse(arguments.vararg) if arguments.vararg else ''}")
    parameters += map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    if arguments.kwarg:
        parameters.append(f"**{ast.unparse(arguments.kwarg)}")
    suffix = "" if function.name == "__init__" else f" -> {ast.unparse(function.returns)}"
    signature = f"{name}({', '.join(parameters)}){suffix}"
    if len(signature) > _MAX_LINE_LENGTH:
        lines = "".join(f"    {parameter},\n" for parameter in parameters)
        signature = f"{name}(\n{lines}){suffix}"
    return f"```python\n{signature}\n```"


def _format_attribute(name: str, annotation: ast.expr | None, docstring: str | None) -> str:
    declaration = f"{name}: {ast.unparse(annotation)}" if annotation else name
    return f"- `{declaration}`" + (f": {' '.join(docstring.split())}" if docstring else "")


def _describe_members(class_name: str, body: list[ast.stmt]) -> Iterator[str]:
    """Yield the constructor, a list of the attributes and properties, and then each method."""
    attributes = {}
    methods = {}
    for node, next_node in zip_longest(body, body[1:]):
        match node:
            case ast.FunctionDef(name="__init__"):
                yield _format_signature(node, class_name, is_method=True)
                yield ast.get_docstring(node) or ""
            case ast.AnnAssign(target=ast.Name(id=name)) if not name.startswith("_"):
                docstring = next_node.value.value if isinstance(next_node, ast.Expr) else None
                attributes[name] = _format_attribute(name, node.annotation, docstring)
            case ast.FunctionDef(name=name) if not name.startswith("_"):
                decorators = {ast.unparse(decorator) for decorator in node.decorator_list}
                docstring = ast.get_docstring(node) or ""
                if decorators & {"property", "cached_property"}:
                    attributes[name] = _format_attribute(name, node.returns, docstring)
                else:
                    signature = _format_signature(node, name, "staticmethod" not in decorators)
                    methods[name] = f"### {class_name}.{name}\n\n{signature}\n\n{docstring}"
    yield "\n".join(attributes.values())
    yield from methods.values()


def _parse_definition(value: type) -> ast.stmt:
    return ast.parse(inspect.getsource(value)).body[0]


def _describe_name(name: str) -> Iterator[str]:
    value = getattr(qulymph, name)
    definition = _parse_definition(value)
    yield f"## {name}"
    if isinstance(definition, ast.FunctionDef):
        yield _format_signature(definition, name)
    yield ast.get_docstring(definition) or ""
    if isinstance(definition, ast.ClassDef):
        bases = [base for base in value.__mro__[::-1] if base.__module__.startswith("qulymph.")]
        body = [node for base in bases for node in _parse_definition(base).body]
        yield from _describe_members(name, body)


def render_page() -> str:
    """Return the Markdown of the reference: functions first, then classes."""
    names = sorted(qulymph.__all__, key=lambda name: (name[0].isupper(), name))
    links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
    blocks = [_HEADER, links, *(block for name in names for block in _describe_name(name))]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8", newline="\n")
