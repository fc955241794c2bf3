"""NIfTI volumes give nibabel's values, and those of a row lie on one grid, whose affine is a field."""

import gzip
import pickle

import nibabel
import numpy as np
import pytest

import batchwell as bw
from tests.support import assert_same

VALUES = np.arange(60, dtype="i2").reshape(3, 4, 5)
AFFINE = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.1, 0.2) * (0.7, 0.7, 3), (-90, 12, 40))
PATTERNS = {"ct": "ct{id}.nii", "pet": "pet{id}.nii"}


def save(folder, partners):
    for number, partner in enumerate(partners):
        nibabel.Nifti1Image(VALUES, AFFINE).to_filename(folder / f"ct{number}.nii")
        partner.to_filename(folder / f"pet{number}.nii")


def test_partners_are_turned_to_the_first_volume_and_share_its_affine(tmp_path):
    series = np.stack([VALUES, -VALUES], axis=-1)
    turns = [[[0, -1], [1, 1], [2, 1]], [[2, 1], [0, -1], [1, 1]]]
    save(tmp_path, [nibabel.Nifti1Image(series, AFFINE).as_reoriented(turn) for turn in turns])
    batch = bw.open(PATTERNS, root=tmp_path, fields=["ct", "pet", "ct_affine", "pet_affine"])[:]
    assert_same(batch["pet"], np.stack([series] * 2))
    assert bw.open(PATTERNS, root=tmp_path).fields["pet"].axes == "dhwc"
    for name in ("ct_affine", "pet_affine"):
        assert_same(batch[name], np.stack([nibabel.load(tmp_path / "ct0.nii").affine] * 2))
    alone = bw.open(PATTERNS, root=tmp_path, fields={"volume": "pet", "affine": "pet_affine"})[1]
    stored = nibabel.load(tmp_path / "pet1.nii")
    assert_same(alone, {"volume": stored.dataobj[...], "affine": stored.affine})


def test_a_partner_on_another_grid_is_an_error_of_its_row(tmp_path):
    affines = [AFFINE + shift * np.eye(4, k=3) for shift in (0.0005, 0.002)]
    save(
        tmp_path,
        [*(nibabel.Nifti1Image(VALUES, affine) for affine in affines), nibabel.Nifti1Image(VALUES[1:], AFFINE)],
    )
    data = bw.open(PATTERNS, root=tmp_path)
    assert_same(data[0]["pet"], VALUES)
    for row in (1, 2):
        with pytest.raises(bw.DataError, match=rf"pet{row}\.nii.*row {row}.*grid of its image.*batchwell\.zip"):
            data[row]
    apart = bw.zip(*(bw.open({name: pattern}, root=tmp_path) for name, pattern in PATTERNS.items()))
    assert_same(apart[2]["pet"], VALUES[1:])


@pytest.mark.parametrize(
    ("name", "kinds", "kind"), [("label", None, "mask"), ("target", None, None), ("label", {"label": "image"}, "image")]
)
def test_a_volume_of_labels_is_a_mask(tmp_path, name, kinds, kind):
    save(tmp_path, [nibabel.Nifti1Image(VALUES, AFFINE)])
    assert bw.open({"ct": "ct{id}.nii", name: "pet{id}.nii"}, root=tmp_path, kinds=kinds).fields[name].kind == kind


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("suffix", ["nii", "nii.gz"])
def test_nifti_gives_what_nibabel_gives(tmp_path, kind, suffix):
    rng = np.random.default_rng(0)
    for number in range(3):
        scan = kind(rng.normal(0, 300, (4, 5, 3 + number)), np.eye(4), kind.header_class(endianness="<>"[number % 2]))
        scan.set_data_dtype("i2")  # so that it is stored scaled
        scan.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"scan"))
        scan.to_filename(tmp_path / f"ct_{number}.{suffix}")
        kind(rng.integers(0, 4, (4, 5, 3 + number), "u1"), np.eye(4)).to_filename(tmp_path / f"pet_{number}.{suffix}")
    found = bw.open({name: f"{name}_{{id}}.{suffix}" for name in ("ct", "pet")}, root=tmp_path)[:]
    for name in ("ct", "pet"):
        assert_same(found[name], [nibabel.load(tmp_path / f"{name}_{n}.{suffix}").dataobj[...] for n in range(3)])


@pytest.mark.parametrize(("name", "kinds"), [("seg", None), ("label", None), ("lesion", {"lesion": "mask"})])
def test_a_nifti_mask_comes_in_the_orientation_of_its_image(tmp_path, name, kinds):
    values = np.arange(60, dtype="i2").reshape(3, 4, 5)
    affine = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.1, 0.2) * (0.7, 0.7, 3), (-90, 12, 40))
    scan = nibabel.Nifti1Image(values, affine)
    turns = [[[0, 1], [1, 1], [2, 1]], [[0, -1], [1, -1], [2, 1]], [[2, 1], [0, -1], [1, 1]]]
    masks = [scan.as_reoriented(turn) for turn in turns]
    masks += [nibabel.Nifti1Image(values, None), nibabel.Nifti1Image(values, affine + np.eye(4, k=3)), scan.slicer[1:]]
    for number, mask in enumerate(masks):
        scan.to_filename(tmp_path / f"ct{number}.nii.gz")
        mask.to_filename(tmp_path / f"m{number}.nii.gz")
    data = bw.open({name: "m{id}.nii.gz", "ct": "ct{id}.nii.gz"}, root=tmp_path, kinds=kinds)
    assert_same(pickle.loads(pickle.dumps(data))[:4][name], np.stack([values] * 4))
    for row in (4, 5):
        with pytest.raises(bw.DataError, match=rf"m{row}\.nii\.gz.*grid of its image.*ct{row}\.nii"):
            data[row]


def test_a_damaged_nifti_file_is_never_wrong_data(tmp_path):
    content = bytearray(gzip.compress(nibabel.Nifti1Image(np.ones((4, 4, 4), "u1"), np.eye(4)).to_bytes(), 0))
    content[-20] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(content)
    with pytest.raises(bw.DataError, match=r"a\.nii\.gz.*CRC"):
        bw.open({"x": "{id}.nii.gz"}, root=tmp_path)[0]
