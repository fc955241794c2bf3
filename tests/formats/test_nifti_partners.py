"""The NIfTI volumes of a row lie on one grid, whose affine is a field."""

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
