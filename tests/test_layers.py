"""A package imports only from those above it."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent / "jitgrad"
LAYERS = [
    {"errors", "hints"},
    {"settings"},
    {"ir"},
    {"rewrite"},
    {"ops"},
    {"autodiff"},
    {"schedule"},
    {"tile"},
    {"llvm"},
    {"runtime"},
    {"cpu", "gpu"},
    {"engine"},
    {"tensor"},
    {"nn", "files", "random", "einops_backend"},
    {"optim", "onnx", "distributed", "kernel", "extend", "explore"},
    {"command"},
    {"__init__", "__main__"},
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
ONLY_IMPORTER = {"llvmlite": "llvm", "pycuda": "gpu"}
PACKAGES = sorted({path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")})


def imports_of(package):
    """The file and the dotted name, as a list, of everything that a package imports."""
    for path in [*ROOT.glob(f"{package}.py"), *ROOT.glob(f"{package}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path, [*node.module.split("."), alias.name]) for alias in node.names)


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_upwards(package):
    assert package in DEPTH, f"{package} has no place in the order"
    for path, (library, *inside) in imports_of(package):
        assert ONLY_IMPORTER.get(library, package) == package, f"{path} imports {library}"
        if library == "jitgrad":
            imported = inside[0] if inside and inside[0] in DEPTH else "__init__"
            assert imported == package or DEPTH[imported] < DEPTH[package], f"{path} imports {imported}"


def test_the_parts_of_tensor_have_an_order():
    """`Tensor` may be named early, for annotations."""
    order = ["lazy", "state", "running", "its own modules", "capture", "transforms"]

    def depth(part):
        return order.index(part if part in order else "its own modules")

    for path, names in imports_of("tensor"):
        if names[:2] == ["jitgrad", "tensor"] and path.name != "__init__.py" and names[-1] != "Tensor":
            assert depth(names[2]) <= depth(path.parent.name), f"{path} imports {'.'.join(names)}"
