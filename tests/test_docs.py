"""Runs the code in the README and the manual, and follows their links."""

import re
import shutil
import sys
import types

import numpy as np
import pytest

import batchwell as bw
from tests.support import DATA, ROOT, numbered_images

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXTRAS = ("torch", "lightning", "jax", "keras", "hdf5plugin", "pandas", "openpyxl", "zarr", "xarray", "pyarrow")


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore:::lightning")
def test_the_code_runs(page, tmp_path, monkeypatch):
    for extra in EXTRAS:
        if re.search(rf"\b{extra}\b", "".join(blocks(page))):
            pytest.importorskip(extra)
    monkeypatch.chdir(shutil.copytree(DATA, tmp_path / "data"))
    labels = np.arange(300, dtype=np.uint8)[:, None] % 10
    cifar = bw.from_arrays({"features": numbered_images(300, (3, 32, 32)), "targets": labels})
    bw.write("cifar10.hdf5", {"train": cifar, "test": cifar})
    script = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", script)
    for number, code in enumerate(blocks(page), 1):
        exec(compile(code, f"{page.name}, block {number}", "exec"), vars(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
