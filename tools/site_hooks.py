"""MkDocs hooks that build the site from Markdown that is written to render on GitHub.

They add the pages that are outside docs/, rewrite links to those pages, and convert LaTeX to MathML
so that formulas need neither JavaScript nor a network connection.
"""

import html
import posixpath
import re
from pathlib import Path
from typing import Any

import griffe
from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
EXTERNAL_PAGE_GLOBS = ("CHANGELOG.md", "benchmarks/results/**/*.md", "examples/*.py")
RELATIVE_LINK_PATTERN = re.compile(r"(?<=\]\()(?!\w+:)[\w./-]+(?=[#)])")
MATH_FENCE_PATTERN = re.compile(r"^```math\n(.*?)\n```$", re.S | re.M)
FORMULA_PATTERN = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.S)


def get_site_path(repository_path: str) -> str:
    """Return the MkDocs source path of the file at `repository_path`."""
    return re.sub(r"\.py$", ".md", repository_path.removeprefix("docs/"))


def rewrite_links(markdown: str, repository_path: str) -> str:
    """Return `markdown`, the page at `repository_path`, with links relative to its site path."""
    source_directory = posixpath.dirname(repository_path)
    site_directory = posixpath.dirname(get_site_path(repository_path)) or "."

    def rewrite_link(match: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(source_directory, match[0]))
        return posixpath.relpath(get_site_path(target), site_directory)

    return RELATIVE_LINK_PATTERN.sub(rewrite_link, markdown)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page to `files` for each match of `EXTERNAL_PAGE_GLOBS`."""
    for path in (path for pattern in EXTERNAL_PAGE_GLOBS for path in sorted(ROOT.glob(pattern))):
        repository_path, text = path.relative_to(ROOT).as_posix(), path.read_text("utf-8")
        if path.suffix == ".py":
            markdown = f"# {repository_path}\n\n```python\n{text}```\n"
        else:
            markdown = rewrite_links(text, repository_path)
        files.append(File.generated(config, get_site_path(repository_path), content=markdown))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Rewrite the links of a page in docs/, and convert GitHub's `math` fences to `$$` blocks."""
    if page.file.generated_by is None:
        markdown = rewrite_links(markdown, f"docs/{page.file.src_uri}")
    return MATH_FENCE_PATTERN.sub(r"$$\n\1\n$$", markdown)


def on_page_content(content: str, **_: Any) -> str:
    """Convert the formulas in the HTML `content` to MathML, and keep `mean ± std` on one line."""

    def convert_formula(match: re.Match[str]) -> str:
        latex = html.unescape(match[2])
        # latex2mathml emits no space after a function name, and an ASCII tilde for \sim.
        latex = latex.replace(r"\log ", r"\log\,").replace(r"\sim ", "\\;\N{TILDE OPERATOR}\\;")
        return convert(latex, display="block" if match[1] == "div" else "inline")

    return FORMULA_PATTERN.sub(convert_formula, content).replace(" ± ", "&nbsp;±&nbsp;")


class ExampleSectionExtension(griffe.Extension):
    """Render a docstring's `Example:` section as a doctest. Griffe recognizes only `Examples:`."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
