import ast
import errno
import json
import os
import re
import shutil
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import filelock
import publish
import pytest
import robustness
from harness import results
from harness.training import experiment, tables

ROOT = Path(__file__).parents[2]


def test_differences_are_paired_by_seed():
    values = {("chi", 0): 10, ("chi", 1): 20, ("max_entropy", 1): 21, ("max_entropy", 0): 11}
    runs = [
        {"arm": condition, "sigma": 0.1, "seed": seed, "scores": {"summary": {"clean": value}}}
        for (condition, seed), value in values.items()
    ]
    table = tables.format_table({"runs": runs}, "summary", 0.1)
    assert "15.0 ± 7.1" in table
    assert "+1.0 ± 0.0" in table


def test_newer_results_format_raises(tmp_path):
    (tmp_path / "results.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="format 2"):
        results.update_results(tmp_path, {})


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1}', '{"format_version": 1, "set'])
def test_corrupt_results_file_raises_and_is_unchanged(text, tmp_path):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(ValueError, match=r"results\.json"):
        results.update_results(tmp_path, {})
    assert (tmp_path / "results.json").read_text() == text


def test_0_1_0_results_load_and_accept_new_runs(tmp_path, capsys):
    path = shutil.copy(ROOT / "tests/stored/results-1.json", tmp_path / "results.json")
    stored = json.loads(path.read_text())
    assert results.load_results(path) == stored
    options = "--steps 20 --sigma 0.2 --radii 1 --attacked 20 --arms none chi max_entropy"
    robustness.main([*options.split(), "--out", str(tmp_path)])
    updated = results.load_results(path)
    assert (updated["settings"], updated["runs"][:2]) == (stored["settings"], stored["runs"])
    assert updated["runs"][2]["arm"] == "max_entropy"
    table = re.sub(" +", " ", capsys.readouterr().out)
    assert "| condition | clean | corrupted | all | PGD 1 |" in table
    assert "| chi (Gaussian) | 39.1 | 33.6 | | 15.0 |" in table


def test_full_disk_exits_with_one_line_and_keeps_the_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "results.json"
    results.save_results(path, {"runs": [1]})
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    message = r"^error: cannot write .*results\.json': No space left on device$"
    with pytest.raises(SystemExit, match=message), experiment.exit_on_user_error():
        results.save_results(path, {"runs": [1, 2]})
    assert results.load_results(path)["runs"] == [1]
    assert list(tmp_path.iterdir()) == [path]


def test_run_locked_by_another_process_is_deferred(tmp_path):
    runs = [experiment.TrainingRun("chi", 0.1, seed) for seed in range(2)]
    locked_runs = experiment._iterate_with_lock(runs, tmp_path)
    with filelock.FileLock(f"{runs[0].get_checkpoint_path(tmp_path)}.lock"):
        assert next(locked_runs) == runs[1]
    assert list(locked_runs) == runs[:1]


@pytest.mark.parametrize("page", publish.list_pages(), ids=lambda page: str(page.relative_to(ROOT)))
def test_published_tables_match_the_results_files(page):
    text = page.read_text("utf-8")
    assert publish.update_tables(text) == text, "run benchmarks/publish.py"


def test_every_readme_table_is_generated():
    text = (ROOT / "README.md").read_text("utf-8")
    sources = {match[2] for match in publish.TABLE_PATTERN.finditer(text)}
    assert sources >= set(publish.README_TABLES)
    assert not re.search(r"\| +\d+\.\d+", publish.TABLE_PATTERN.sub("", text))


def test_outdated_readme_table_is_regenerated():
    page = publish.update_tables("<!-- denoise: readme -->\n| 99.99 |\n<!-- end -->")
    assert "99.99" not in page
    assert "| (the noisy input) | 34.15 | 20.17 | 14.15 |" in re.sub(" +", " ", page)


def test_every_results_file_is_quoted_by_a_page():
    quoted_sources = {
        match[2]
        for page in publish.list_pages()
        for match in publish.TABLE_PATTERN.finditer(page.read_text("utf-8"))
    }
    stored_sources = {
        path.parent.name if path.name == results.FILE_NAME else path.stem
        for path in publish.RESULTS.rglob("*.json")
    }
    assert stored_sources == quoted_sources


def test_examples_import_only_declared_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = project["dependencies"] + [entry for name in extras for entry in extras[name]]
    declared = {re.match(r"[\w.-]+", requirement)[0].lower() for requirement in requirements}
    imported = set()
    for path in ROOT.glob("examples/*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.split(".")[0])
    packages = metadata.packages_distributions()
    for name in imported - sys.stdlib_module_names - {"normaug"}:
        assert declared & {package.lower() for package in packages.get(name, [name])}, name
