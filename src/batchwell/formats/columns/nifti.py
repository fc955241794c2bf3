"""Reads the headers of NIfTI files through nibabel, and brings one volume to the orientation of another."""

from __future__ import annotations

from typing import IO, Any

import numpy as np

from batchwell._native.arrays import Array

# A NIfTI file starts with the size of its header, which tells its version.
VERSIONS = {size.to_bytes(4, order): version for version, size in ((1, 348), (2, 540)) for order in ("little", "big")}
# Two grids are the same if no entry of their affines differs by more than this.
_TOLERANCE = 0.001


def read_header(stream: IO[bytes]) -> Any:
    """Return nibabel's header of a file. Raise ValueError if it is invalid."""
    try:
        import nibabel
        from nibabel.spatialimages import HeaderDataError
        from nibabel.wrapstruct import WrapStructError
    except ImportError as error:
        raise ImportError("NIfTI files need nibabel. Install it with: pip install 'batchwell[nifti]'") from error
    start = stream.read(4)
    if start not in VERSIONS:
        raise ValueError("it is not a NIfTI file, as the others of its field are")
    header_type = nibabel.Nifti1Header if VERSIONS[start] == 1 else nibabel.Nifti2Header
    try:
        header = header_type(start + stream.read(header_type.sizeof_hdr - 4), check=False)
        # Each of these raises for a damaged header.
        header.get_slope_inter(), header.get_data_shape(), header.get_data_dtype(), header.get_data_offset()
    except (HeaderDataError, WrapStructError, KeyError) as error:
        raise ValueError(f"its header is damaged ({error})") from error
    if header["magic"] != header_type.single_magic:
        raise ValueError("it is only a header, whose values lie in another file")
    return header


def affine(header: Any) -> Array:
    """Return the map from voxels to places. Where a header records none, nibabel makes one from the voxels' sizes."""
    # The field for the handedness may be left at 0, which stands for 1.
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
    return np.asarray(header.get_best_affine(), np.float64)


def reoriented(values: Array, header: Any, reference: Any) -> Array | None:
    """Return a volume with its axes ordered and directed as those of `reference`, or None if their grids differ."""
    from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

    rank, wanted = values.ndim, (*reference.get_data_shape(), 1, 1)[:3]
    values = values.reshape(values.shape + (1,) * (3 - rank))
    are_placed = all(stored["sform_code"] or stored["qform_code"] for stored in (header, reference))
    if are_placed and not np.array_equal(current := affine(header), needed := affine(reference)):
        turn = io_orientation(np.linalg.solve(needed, current))
        if np.isnan(turn).any() or not np.allclose(current @ inv_ornt_aff(turn, values.shape), needed, 0, _TOLERANCE):
            return None
        values = apply_orientation(values, turn)
    return values.reshape(values.shape[:rank]) if values.shape[:3] == wanted else None
