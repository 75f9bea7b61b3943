"""Write docs/api.md and docs/api/ from signatures and docstrings. Run `python -m tools.write_api` from the root."""

import ast
import inspect
import re
import sys
import textwrap
from enum import Enum
from functools import cache, cached_property
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import jitgrad as jg

DOCS = Path(__file__).parent.parent / "docs"
WIDTH = 118
_WHOLE_WORDS = {"break_long_words": False, "break_on_hyphens": False}
PAGES = {
    "jitgrad": ("Functions and tensors", ["jitgrad", "jitgrad.random", "jitgrad.settings:Options", "jitgrad.errors"]),
    "nn": ("Neural networks", ["jitgrad.nn", "jitgrad.nn.functional", "jitgrad.nn.init", "jitgrad.nn.utils"]),
    "training": ("Optimizers and ranks", ["jitgrad.optim", "jitgrad.optim.lr_scheduler", "jitgrad.distributed"]),
    "onnx": ("ONNX", ["jitgrad.onnx", "jitgrad.onnx.backend"]),
    "explore": ("Inspecting, profiling and debugging", ["jitgrad.explore"]),
    "kernel": ("Tile kernels", ["jitgrad.kernel"]),
    "compiler": (
        "Extending the compiler",
        [
            "jitgrad.extend", "jitgrad.rewrite", "jitgrad.rewrite.simplify:simplify",
            "jitgrad.rewrite.composites:lower_composites", "jitgrad.rewrite.fma:fuse_multiply_add", "jitgrad.ir",
            "jitgrad.ir.payloads:Param", "jitgrad.ir.interpreter:evaluate", "jitgrad.ir.printer:format_graph",
            "jitgrad.ir.verify:verify_graph",
        ],
    ),
}  # fmt: skip
"""Each page's title and modules. A name after a colon is the only public one in its module."""

RECEIVED = ("jitgrad.explore", "jitgrad.onnx", "jitgrad.kernel", "jitgrad.extend")
FOR_TENSORS = {"UOp": "Tensor", "Operand": "Tensor | float"}
"""What `lift` makes of the annotations in `jitgrad.ops`."""
ALIASES = {
    "Index": "int", "ShapeLike": "int | Sequence[int]", "Axes": "int | Sequence[int] | None",
    "PerAxis": "int | Sequence[int]", "OutputSize": "int | Sequence[int | None]",
    "Params": "Iterable[Tensor] | Iterable[dict]", "Group": "dict", "_Ordered": "Module",
    "Handle": "Tensor", "_Function": "Callable", "_Watcher": "Observer",
}  # fmt: skip


class Entry(NamedTuple):
    name: str
    head: str
    doc: str
    members: tuple = ()


class Text(str):
    """Prints in a signature without quotes."""

    __repr__ = str.__str__


def public_names(section):
    module, _, only = section.partition(":")
    module = import_module(module)
    if only or hasattr(module, "__all__"):
        names = [only] if only else module.__all__
    elif module is jg:
        names = set(dir(jg)) - set(jg.explore.__all__)
    else:
        names = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    found = {name: getattr(module, name) for name in sorted(names, key=lambda name: (name.lower(), name))}
    return {name: value for name, value in found.items() if name[0] != "_" and not isinstance(value, ModuleType)}


@cache
def documented_variables(owner):
    """The string after each assignment in a module, a class or its constructor. A field without one has ""."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(owner)))
    body = tree.body[0].body if inspect.isclass(owner) else tree.body
    constructor = [line for each in body if getattr(each, "name", "") == "__init__" for line in each.body]
    is_record = hasattr(owner, "_fields") or hasattr(owner, "__dataclass_fields__")
    found = {}
    for line, after in pairwise([*body, None, *constructor, None]):
        if isinstance(line, ast.Assign | ast.AnnAssign):
            name = ast.unparse(line.targets[0] if isinstance(line, ast.Assign) else line.target).removeprefix("self.")
            head = field_head(name, line, is_record) if isinstance(line, ast.AnnAssign) else name
            doc = after.value.value if isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant) else ""
            if name.isidentifier() and (doc or (is_record and isinstance(line, ast.AnnAssign))):
                found[name] = Entry(name, head, inspect.cleandoc(doc))
    return found


def field_head(name, line, with_default):
    default = f" = {ast.unparse(line.value)}" if with_default and line.value else ""
    return f"{name}: {renamed(ast.unparse(line.annotation), ALIASES)}{default * ('field(' not in default)}"


def renamed(text, names):
    return Text(
        re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text.replace("'", '"').replace("builtins.", ""))
    )


def annotation(given, names):
    if given in (inspect.Parameter.empty, "Any"):
        return inspect.Parameter.empty
    return renamed(given if isinstance(given, str) else inspect.formatannotation(given), names)


def call_of(name, function, is_method=False, returns=True):
    signature = inspect.signature(function)
    names = ALIASES | (FOR_TENSORS if inspect.unwrap(function).__module__.startswith("jitgrad.ops") else {})
    if inspect.isgeneratorfunction(getattr(function, "__wrapped__", None)):  # as `contextmanager` wraps one
        names["Iterator"] = "ContextManager"
    parameters = [
        each.replace(
            annotation=annotation(each.annotation, names),
            default=Text("...") if type(each.default) is object else each.default,
        )
        for each in list(signature.parameters.values())[is_method:]
    ]
    result = signature.return_annotation if returns and signature.return_annotation not in (None, "None") else "Any"
    return name + str(inspect.Signature(parameters, return_annotation=annotation(result, names)))


def members_of(cls, public):
    """Those that no public base class lists, and that are not functions of `jitgrad` too."""
    listed = {each for base in cls.__mro__[1:] if base in public for each in base.__mro__}
    own = [each for each in reversed(cls.__mro__) if each not in listed and each.__module__.startswith("jitgrad")]
    members = {}
    for owner in own:
        members |= {name: each for name, each in documented_variables(owner).items() if "ClassVar" not in each.head}
        for name, member in list(vars(owner).items()):
            function = getattr(member, "__func__", member)
            if isinstance(member, property | cached_property):
                members[name] = Entry(name, name, inspect.getdoc(getattr(cls, name)) or "")
            elif inspect.isfunction(function) and function.__name__[0] != "_":
                is_override = not function.__doc__ and any(name in vars(base) for base in listed)
                if not is_override and function is not getattr(jg, name, None):
                    head = call_of(name, function, is_method=not isinstance(member, staticmethod))
                    prefix = f"{cls.__name__}." * isinstance(member, staticmethod | classmethod)
                    members[name] = Entry(name, prefix + head, inspect.getdoc(getattr(cls, name)) or "")
    return tuple(member for name, member in members.items() if name[0] != "_")


def class_entry(name, cls, public):
    doc = inspect.cleandoc(ast.get_docstring(ast.parse(inspect.getsource(cls)).body[0]) or "")
    if issubclass(cls, Enum):
        return Entry(name, f"class {name}", doc and f"{doc} The members are {quoted(cls.__members__)}.")
    base = next((each for each in cls.__mro__[1:-1] if each in public or each.__module__ == "builtins"), tuple)
    doc += f" It extends `{base.__name__}`." * bool(doc and base is not tuple)
    if cls is jg.Tensor:
        shared = [name for name, value in public_names("jitgrad").items() if getattr(cls, name, ...) is value]
        doc += f"\n\nThese functions are its methods too: {quoted(shared)}."
    constructor = cls.__new__ if cls.__init__ is object.__init__ else cls.__init__
    is_called = inspect.isfunction(constructor) and not hasattr(cls, "_fields") and not hides_constructor(cls)
    head = call_of(name, constructor, is_method=True, returns=False) if is_called else name
    return Entry(name, f"class {head}", doc, members_of(cls, public))


def hides_constructor(cls):
    """Whether to leave out the constructor: users only receive the objects, or a record's fields are listed."""
    return cls.__module__.startswith(RECEIVED) or hasattr(cls, "__dataclass_fields__")


def entries_of(section):
    """All its public names but the constants."""
    public = {value for _, each in PAGES.values() for part in each for value in public_names(part).values()}
    for name, value in public_names(section).items():
        if inspect.isclass(value):
            yield class_entry(name, value, public)
        elif inspect.isroutine(value):
            yield Entry(name, call_of(name, value), inspect.getdoc(value) or "")
        elif not is_constant(value):
            homes = [each for key, each in sys.modules.items() if key.startswith("jitgrad") and name in vars(each)]
            docs = [entry.doc for home in homes if (entry := documented_variables(home).get(name))]
            yield Entry(name, name, docs[0] if docs else "")


def is_constant(value):
    return isinstance(value, jg.DType | float | None)


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def filled(text, first="", rest=""):
    """No line starts with a sign, which Markdown could take for a list or a quotation."""
    joined = re.sub(r" (?=[-+*>#=|]|\d+[.)] )", "\0", " ".join(text.split()))
    return textwrap.fill(joined, WIDTH, initial_indent=first, subsequent_indent=rest, **_WHOLE_WORDS).replace("\0", " ")


def item(entry, indent=""):
    inside = indent + "  "
    paragraphs = [filled(each, inside, inside) for each in entry.doc.split("\n\n") if each]
    text = filled(f"**`{entry.head}`**", f"{indent}- ", inside) + "\\\n" * bool(paragraphs) + "\n\n".join(paragraphs)
    return "\n".join([text, *(item(member, inside) for member in entry.members)])


def section_text(section):
    module = section.partition(":")[0]
    parts = [f"## `{module}`", *(map(filled, sys.modules[module].__doc__.split("\n\n")) if module == section else ())]
    if constants := [name for name, value in public_names(section).items() if is_constant(value)]:
        parts.append(filled(f"Its constants are {quoted(constants)}."))
    return "\n\n".join([*parts, "\n".join(map(item, entries_of(section)))])


def pages():
    """The text of each file."""
    note = "<!-- Written by `python -m tools.write_api` from the docstrings. Edit those instead. -->"
    texts, index = {}, []
    for page, (title, sections) in PAGES.items():
        modules = [import_module(section.partition(":")[0]).__name__ for section in sections]
        texts[DOCS / "api" / f"{page}.md"] = "\n\n".join([note, f"# {title}", *map(section_text, sections)]) + "\n"
        index.append(filled(f"[{title}](api/{page}.md): {quoted(modules)}", "- ", "  "))
    rule = "A parameter shown as `Tensor` in an operation also takes a NumPy array or a nested list."
    return texts | {DOCS / "api.md": "\n\n".join([note, "# API reference", "\n".join(index), rule]) + "\n"}


if __name__ == "__main__":
    for path, text in pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
