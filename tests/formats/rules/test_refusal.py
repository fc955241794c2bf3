"""There is one refusal. It outlines the source, and names known files by their signatures."""

import pickle
import zipfile

import pytest

import batchwell as bw
from tests.formats.hdf5.layout_support import ramp
from tests.formats.images.samples import make_images


def refusal_of(source):
    with pytest.raises(bw.DataError) as caught:
        bw.open(source)
    return caught.value


def test_a_tree_is_outlined_with_shapes_counts_and_real_names(saved):
    path = saved({f"scans/s{number}": ramp(3, 2) for number in range(30)})
    assert str(refusal_of(path)).splitlines()[1:] == [
        "It holds:",
        "    scans/",
        "      s0: int32 (3, 2)",
        "      s1: int32 (3, 2)",
        "      and 28 more, up to s29",
        "Pass one of these, or your own:",
        "    records='scans/*'  # each name is one sample",
        "    along=0  # each is a field, with its rows on the first axis",
    ]


@pytest.mark.parametrize("is_archive", [False, True])
def test_a_folder_is_outlined(tmp_path, is_archive):
    source = make_images(tmp_path / "set", *(f"{kind}/{n}.png" for kind in ("images", "masks") for n in range(9)))
    if is_archive:
        with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
            for path in source.rglob("*.png"):
                archive.write(path, path.relative_to(source))
    lines = str(refusal_of(tmp_path / "set.zip" if is_archive else source)).splitlines()
    assert lines[1:4] == ["It holds:", "    images/", "      '0.png', '1.png', '2.png' and 6 more"]


def test_a_refusal_survives_pickling(saved):
    refusal = refusal_of(saved({"x": ramp(6, 2), "z": ramp(5)}))
    assert str(pickle.loads(pickle.dumps(refusal))) == str(refusal)


@pytest.mark.parametrize("name", ["a.h5", "a.parquet", "a.csv", "a.npz", "a.tar"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n")
    assert "git lfs pull" in str(refusal_of(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [("scan.dcm", bytes(128) + b"DICM" + bytes(99), "DICOM"), ("large.nc", b"CDF\x05" + bytes(28), "netCDF")],
)
def test_a_sound_file_of_another_format_is_not_called_damaged(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    message = str(refusal_of(tmp_path / name))
    assert words in message
    assert "damaged" not in message
