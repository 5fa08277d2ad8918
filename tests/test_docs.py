"""Code snippets and docstring examples run, links resolve, and the API reference is complete."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CURRENT_PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("benchmarks/results/**/*.md")),
]
STORED_PAGES = sorted(ROOT.glob("tests/stored/docs-*.md"))  # the snippets of earlier releases
PAGES_WITH_SNIPPETS = [
    "README.md",
    "docs/apply.md",
    "docs/distributions.md",
    "docs/frameworks.md",
    "docs/index.md",
    "docs/migrating.md",
    "docs/noise-types.md",
    "docs/previews.md",
    "docs/recipes.md",
    "docs/robustness.md",
    "docs/usage.md",
    "tests/stored/docs-1.md",
    "tests/stored/docs-2.md",
]
OPTIONAL_MODULES = ["batchgeneratorsv2", "datasets", "ray", "ultralytics"]  # .ci/run installs them
PUBLIC_MODULES = [
    importlib.import_module(f"normaug{suffix}")
    for suffix in (
        *("", ".albumentations", ".apply", ".distributions"),
        *(".image_files", ".kornia", ".monai"),
    )
]
PUBLIC_OBJECTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in PUBLIC_MODULES
    for name in module.__all__
    if callable(getattr(module, name))
}


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def extract_snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def get_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8").lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


# One case per snippet, so a page without snippets contributes no passing case.
SNIPPETS = [
    pytest.param(snippet, id=f"{get_page_id(page)}-{index}")
    for page in [*CURRENT_PAGES, *STORED_PAGES]
    for index, snippet in enumerate(extract_snippets(page))
]
LINKS = [
    pytest.param(page, target, anchor, id=f"{get_page_id(page)}-{target}#{anchor}")
    for page in CURRENT_PAGES
    for target, anchor in sorted(
        set(re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")))
    )
]


def configure_local_ray(home_directory, monkeypatch):
    """Make `ray.init` start a new instance on the loopback interface, with no outbound requests."""
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # selects loopback on Linux too
    # Without this file, Ray queries cloud metadata servers even if usage statistics are disabled.
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(home_directory))


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_snippet_runs_in_an_empty_namespace(snippet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if re.search(r"^import ray\b", snippet, re.M):
        configure_local_ray(tmp_path, monkeypatch)
    for module in OPTIONAL_MODULES:
        if re.search(rf"^(from|import) {module}\b", snippet, re.M):
            pytest.importorskip(module)
    exec(snippet, {"__name__": "snippet"})


@pytest.mark.parametrize("page_id", PAGES_WITH_SNIPPETS)
def test_page_has_collected_snippets(page_id):
    assert f"{page_id}-0" in [snippet.id for snippet in SNIPPETS]


def test_every_python_code_block_is_collected():
    text = "\n".join(page.read_text("utf-8") for page in [*CURRENT_PAGES, *STORED_PAGES])
    assert len(re.findall(r"(?:```|~~~) *py", text, re.I)) == len(SNIPPETS)


@pytest.mark.parametrize(("page", "target", "anchor"), LINKS)
def test_relative_link_resolves(page, target, anchor):
    path = page.parent / (target or page.name)
    assert path.exists()
    if anchor:
        assert anchor in get_anchors(path)


def test_api_reference_includes_every_public_object():
    entries = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert set(entries) >= set(PUBLIC_OBJECTS)


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_docstring_documents_every_parameter(name):
    documented = re.findall(r"^    (\w+):", inspect.getdoc(PUBLIC_OBJECTS[name]), re.M)
    assert set(inspect.signature(PUBLIC_OBJECTS[name]).parameters) <= set(documented)


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_docstring_has_a_passing_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(PUBLIC_OBJECTS[name].__doc__, {}, name, None, 0)
    failure_count, attempt_count = doctest.DocTestRunner().run(example)
    assert attempt_count > 0
    assert failure_count == 0
