"""Every import within `normaug` points from a higher layer to a lower one.

Module names here are relative to `normaug`, such as "core.options" or "kernels.cpu.__init__".
"""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "normaug"

INTERFACES = {
    "__init__",
    "__main__",
    "albumentations",
    "cli",
    "functional",
    "kornia",
    "monai",
    "transform",
}
# From highest to lowest. Interfaces may import each other; packages in one layer may not.
LAYERS = [
    INTERFACES,
    {"apply", "evaluation", "preview"},
    {"adapters", "distributions", "image_files"},
    {"core"},
    {"kernels"},
    {"sampling"},
]
LAYER_INDICES = {name: index for index, layer in enumerate(LAYERS) for name in layer}
SUBPACKAGES = {"kernels.cpu", "kernels.cpu.compiler", "kernels.gpu", "kernels.reference"}
# These packages call the public `decoupled_noise`, and so need no knowledge of the kernels.
UPWARD_IMPORTS = {
    (name, "functional") for name in ("apply", "distributions", "evaluation", "preview")
}
# The compiler contains no noise code, so it imports only itself and the compilation lock.
COMPILER_IMPORTS = ["kernels.cpu.compiler", "kernels.fork_safety"]
EXPORT_ONLY_PACKAGES = ["apply", "distributions", "evaluation", "image_files", "preview"]


def read_sources(directory):
    """Return the source code of every module under `directory`, keyed by module name."""
    return {
        ".".join(path.relative_to(directory).with_suffix("").parts): path.read_text("utf-8")
        for path in directory.rglob("*.py")
    }


SOURCES = read_sources(PACKAGE_DIRECTORY)


def get_component(module):
    """Return the top-level package or module that contains `module`."""
    return module.partition(".")[0]


def is_within(module, package):
    return f"{module}.".startswith(f"{package}.")


def find_components(modules):
    """Return the top-level modules and the packages, at any depth, that contain `modules`."""
    return {
        name for module in modules for name in (get_component(module), module.rsplit(".", 1)[0])
    }


def find_imports(module, source):
    """Yield each name that `source`, the code of `module`, imports from `normaug` in any scope."""
    package = f"normaug.{module}".rpartition(".")[0]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{parent}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            if is_within(name, "normaug"):
                imported = name.partition(".")[2]
                # `import normaug` and `from normaug import DecoupledNoise` both use __init__.py.
                yield imported if get_component(imported) in LAYER_INDICES else "__init__"


def is_import_allowed(module, imported):
    if is_within(module, "kernels.cpu.compiler"):
        return any(is_within(imported, allowed) for allowed in COMPILER_IMPORTS)
    for backend, other_backend in [("kernels.cpu", "kernels.gpu"), ("kernels.gpu", "kernels.cpu")]:
        if is_within(module, backend) and is_within(imported, other_backend):
            return False
    importer, dependency = get_component(module), get_component(imported)
    return (
        importer == dependency
        or importer in INTERFACES
        or (importer, dependency) in UPWARD_IMPORTS
        or LAYER_INDICES[importer] < LAYER_INDICES[dependency]
    )


def find_forbidden_imports(module, source):
    return [name for name in find_imports(module, source) if not is_import_allowed(module, name)]


def find_non_export_statements(source):
    """Return the statements of `source` other than a docstring, re-exports and `__all__`."""
    tree = ast.parse(source)
    statements = tree.body[1:] if ast.get_docstring(tree) else tree.body
    export_prefixes = ("from normaug.", "from .", "__all__ = ")
    return [code for code in map(ast.unparse, statements) if not code.startswith(export_prefixes)]


def test_tables_list_every_package_and_top_level_module():
    assert find_components(SOURCES) == LAYER_INDICES.keys() | SUBPACKAGES


@pytest.mark.parametrize(
    ("path", "expected"),
    [("extra.py", "extra"), ("extra/__init__.py", "extra"), ("kernels/mps/rng.py", "kernels.mps")],
)
def test_unlisted_package_or_module_is_detected(tmp_path, path, expected):
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / path).touch()
    components = find_components(read_sources(tmp_path))
    assert components - LAYER_INDICES.keys() - SUBPACKAGES == {expected}


@pytest.mark.parametrize("component", sorted({get_component(module) for module in SOURCES}))
def test_imports_follow_layer_order(component):
    assert component in LAYER_INDICES, f"add {component!r} to LAYERS"
    violations = [
        f"{module} imports {imported}"
        for module, source in SOURCES.items()
        if get_component(module) == component
        for imported in find_forbidden_imports(module, source)
    ]
    assert violations == []


@pytest.mark.parametrize(
    ("module", "source", "expected"),
    [
        ("sampling.parameters", "import normaug.kernels.common as common", "kernels.common"),
        ("kernels.seeds", "from normaug import kernels, core", "core"),
        ("kernels.seeds", "def load_core():\n    from normaug.core import axes", "core.axes"),
        ("kernels.__init__", "from ..core import axes", "core.axes"),
        ("core.axes", "from .. import adapters", "adapters"),
        ("core.axes", "if TYPE_CHECKING:\n    import normaug.transform", "transform"),
        ("core.axes", "import normaug", "__init__"),
        ("adapters.base", "from normaug import DecoupledNoise", "__init__"),
        ("adapters.base", "from normaug import functional", "functional"),
        ("adapters.base", "from normaug import distributions", "distributions"),
        ("image_files.reading", "from normaug.preview import grid", "preview.grid"),
        ("evaluation.curve", "from normaug import preview", "preview"),
        ("preview.grid", "from normaug import cli", "cli"),
        ("kernels.cpu.launch", "from ..gpu import rng", "kernels.gpu.rng"),
        ("kernels.gpu.__init__", "from normaug.kernels import cpu", "kernels.cpu"),
        ("kernels.cpu.compiler.jit", "from .. import rng", "kernels.cpu.rng"),
        ("kernels.cpu.compiler.jit", "from normaug.kernels import common", "kernels.common"),
        ("kernels.cpu.compiler.jit", "from normaug import sampling", "sampling"),
    ],
)
def test_forbidden_import_is_detected(module, source, expected):
    assert find_forbidden_imports(module, source) == [expected]


@pytest.mark.parametrize("package", EXPORT_ONLY_PACKAGES)
def test_package_init_only_exports(package):
    assert find_non_export_statements(SOURCES[f"{package}.__init__"]) == []


@pytest.mark.parametrize("statement", ["def load_model():\n    pass", "LIMIT = 1", "import torch"])
def test_non_export_statement_is_detected(statement):
    source = f'"""Docstring."""\nfrom .curve import Curve\n__all__ = ["Curve"]\n{statement}'
    assert find_non_export_statements(source) == [statement]
