"""Runs the code in the README and the manual, and follows their links."""

import re
import shutil
import sys
import types

import pytest

import batchwell as bw
from tests.support import DATA, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXTRAS = ["torch", "torchvision", "lightning", "jax", "keras", "transformers"]
EXTRAS += ["hdf5plugin", "pandas", "openpyxl", "zarr", "xarray", "pyarrow"]
# These words in an example show that it needs a package that it does not import.
NEEDS = {"hf_parquet": "pyarrow", "http": "obstore"}


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore:::lightning")
def test_the_code_runs(page, tmp_path, monkeypatch):
    for word, extra in [*zip(EXTRAS, EXTRAS, strict=True), *NEEDS.items()]:
        if re.search(rf"\b{word}\b", "".join(blocks(page))):
            pytest.importorskip(extra)
    # The README's example must work with no files at all.
    if page != PAGES[0]:
        shutil.copytree(DATA, tmp_path / "tests/data")
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", script)
    for number, code in enumerate(blocks(page), 1):
        exec(compile(code, f"{page.name}, block {number}", "exec"), vars(script))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_navigation_has_every_page():
    listed = re.findall(r"([\w/-]+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert sorted(ROOT / "docs" / name for name in listed) == PAGES[1:]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")], ids=lambda page: page.name)
def test_the_recipes_load(page, tmp_path):
    for text in blocks(page, "yaml"):
        (tmp_path / "recipe.yaml").write_text(text)
        assert "train" in repr(bw.Recipe.load(tmp_path / "recipe.yaml"))
