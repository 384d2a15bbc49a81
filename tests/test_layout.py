"""The rules for the source tree that import-linter cannot check; see CONTRIBUTING.md."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TOP_FOLDERS = ("master", "worker", "driver", "tui", "gpuyard")
SOURCES = [path for top in TOP_FOLDERS for path in sorted((ROOT / top).rglob("*.py"))]
SOURCES = [path for path in SOURCES if path == path.resolve()]  # not through gpuyard/'s links
FOLDERS = sorted({str(path.parent.relative_to(ROOT)) for path in SOURCES})
MAX_FILES = 13


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_is_small_and_says_what_it_holds_and_may_import(folder):
    assert len([p for p in (ROOT / folder).glob("*.py") if p.stem != "__init__"]) <= MAX_FILES
    assert "import" in ast.get_docstring(ast.parse((ROOT / folder / "__init__.py").read_text()))


def test_imports_are_relative_within_a_top_level_folder_and_go_through_gpuyard_between_them():
    wrong = []
    for path in SOURCES:
        top = path.relative_to(ROOT).parts[0]
        own = "gpuyard.(cli|model|wire)" if top == "gpuyard" else f"gpuyard.{top}"
        pattern = rf"(from|import) ({own}|master|worker|driver|tui)\b"
        nodes = ast.walk(ast.parse(path.read_text()))
        imports = [ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
        if path.name != "boot.py":  # It is run by path, so it belongs to no package.
            wrong += [(path, line) for line in imports if re.match(pattern, line)]
    assert wrong == []


def test_the_architecture_page_lists_every_folder():
    page = (ROOT / "docs/architecture.md").read_text()
    assert [folder for folder in FOLDERS if f"`{folder}/`" not in page] == []


def test_every_path_that_the_docs_or_the_source_mention_exists():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *SOURCES]
    tops = "|".join([*TOP_FOLDERS, "tests", "benchmarks", "docs"])
    pattern = rf"(?<![\w/.~$-])(?:{tops})/[\w/]+(?:\.py|\.md|/(?=`))"
    mentioned = {(p.name, path) for p in pages for path in re.findall(pattern, p.read_text())}
    assert len(mentioned) > 20
    assert sorted(each for each in mentioned if not (ROOT / each[1]).exists()) == []


def test_every_link_between_pages_reaches_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {"", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)}

    links = [
        (page.parent / (target or page.name), anchor)
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
        for target, anchor in re.findall(r"\]\(([\w./-]+\.md)?(?:#([\w-]+))?\)", page.read_text())
    ]
    assert len(links) > 50
    assert [(page.name, anchor) for page, anchor in links if anchor not in anchors(page)] == []
