"""Globs and listings of local folders agree with the standard library's."""

import glob
import os

import pytest

from batchwell.io.paths import files_and_folders, matches


@pytest.fixture
def tree(tmp_path, monkeypatch):
    for name in ("1.jpg", ".2.jpg", "a/3.jpg", "a/4.png", "a/b/5.jpg", "a/.c/6.jpg", "d.jpg/7.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "linked").symlink_to(tmp_path / "a")
    (tmp_path / "broken.jpg").symlink_to(tmp_path / "nothing")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("start", ["", "./", "{}/", "a/../"])
@pytest.mark.parametrize("end", ["*.jpg", ".*", "*/*", "**/*.jpg", "*/**/?.*", "a/**", "*/", "*/3.jpg", "x/*", "a//*"])
def test_a_glob_matches_what_the_standard_one_does(tree, start, end):
    pattern = start.format(tree) + end
    expected = glob.glob(pattern, recursive=True)
    assert sorted(map(os.path.abspath, matches(pattern))) == sorted(map(os.path.abspath, expected))


def test_a_link_counts_as_what_it_leads_to(tree):
    files, folders = files_and_folders(tree)
    assert (sorted(files), sorted(folders)) == ([".2.jpg", "1.jpg", "broken.jpg"], ["a", "d.jpg", "linked"])
