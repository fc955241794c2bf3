"""Reads the pages and bands of a TIFF through tifffile, where Pillow would leave some out or change their type."""

from __future__ import annotations

import contextlib
import io
import math
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffPage

from batchwell._native.arrays import Array, Bytes
from batchwell.codecs.decoding import (
    MAX_PIXELS,
    ORIENTATION_TAG,
    TRANSPOSED,
    BadImageError,
    Contents,
    Decoding,
    Header,
    Picture,
    damaged_image,
    upright,
)

# Any other interpretation has one band of colour.
_COLOUR_BANDS = {PHOTOMETRIC.RGB: 3, PHOTOMETRIC.YCBCR: 3, PHOTOMETRIC.CIELAB: 3, PHOTOMETRIC.SEPARATED: 4}
_PILLOWS_COMPRESSIONS = frozenset(
    COMPRESSION[name]
    for name in [
        "NONE",
        "CCITTRLE",
        "CCITT_T4",
        "CCITT_T6",
        "LZW",
        "OJPEG",
        "JPEG",
        "ADOBE_DEFLATE",
        "DEFLATE",
        "PACKBITS",
        "LZMA",
        "ZSTD",
    ]
)
_NODATA_TAG = 42113


@contextlib.contextmanager
def _opened(stream: BinaryIO) -> Iterator[TiffFile]:
    """Give the open file. Whatever fails within the block becomes a BadImageError."""
    try:
        # The metadata of these dialects can name other files, or stand in for the list of pages.
        with TiffFile(stream, name="image.tif", is_ome=False, is_mmstack=False, is_scanimage=False) as file:
            yield file
    except BadImageError:
        raise
    except NotImplementedError as error:
        raise _unsupported(error) from error
    except Exception as error:
        raise damaged_image("TIFF", str(error) or type(error).__name__) from error


def _unsupported(cause: object) -> BadImageError:
    return BadImageError(f"this kind of TIFF is not supported ({cause}). Convert it, or pass decode=False.")


def _is_smaller_copy(page: TiffPage, first: TiffPage) -> bool:
    """Tell whether a page has the proportions of the first at no more than half its size, as in a pyramid."""
    height, width = first.imagelength, first.imagewidth
    halved = page.imagelength <= (height + 1) // 2 and page.imagewidth <= (width + 1) // 2
    proportional = abs(page.imagelength * width - page.imagewidth * height) <= max(height, width)
    return halved and proportional and page.imagelength * page.imagewidth < height * width


def _pages(file: TiffFile) -> list[TiffPage]:
    """Return the pages, without thumbnails, the levels of a pyramid and masks of transparency."""
    by_offset: dict[int, TiffPage] = {}
    for page in file.pages:
        if page.offset in by_offset:
            raise ValueError("its list of pages runs in a circle")
        by_offset[page.offset] = page.aspage()
    # Where the list breaks off, tifffile only logs it.
    file.filehandle.seek(file.pages.next_page_offset or 0)
    if any(file.filehandle.read(file.tiff.offsetsize)):
        raise ValueError(f"its list of pages breaks off after {len(by_offset):,}")
    pictures = [page for page in by_offset.values() if not (page.is_reduced or page.is_mask)]
    first, *others = pictures or [file.pages.first]
    return [first, *(page for page in others if not _is_smaller_copy(page, first))]


def _count(file: TiffFile, pages: list[TiffPage]) -> int:
    """Count the planes. ImageJ and some others may list only the first, and store the rest straight after it."""
    if len(file.pages) == 1 and (file.is_imagej or file.is_shaped or file.is_stk) and file.series[0].is_truncated:
        return file.series[0].size // pages[0].size
    return sum(page.imagedepth for page in pages)


def _are_alike(pages: list[TiffPage]) -> bool:
    return len({(page.imagelength, page.imagewidth, page.samplesperpixel, page.dtype) for page in pages}) == 1


def _is_ordinary(page: TiffPage) -> bool:
    """Tell whether a page is a picture of up to 8 bits that Pillow reads, with no bands but colour and alpha."""
    file = page.parent
    has_alpha = bool(page.extrasamples) and page.extrasamples[0] != EXTRASAMPLE.UNSPECIFIED
    return (
        page.dtype in (np.uint8, np.bool_)
        and page.bitspersample in ((1, 2, 4, 8) if page.samplesperpixel == 1 else (8,))
        and page.compression in _PILLOWS_COMPRESSIONS
        and (page.photometric in _COLOUR_BANDS or page.photometric <= PHOTOMETRIC.PALETTE)
        and page.samplesperpixel <= _COLOUR_BANDS.get(PHOTOMETRIC(page.photometric), 1) + has_alpha
        and not (file.is_bigtiff and file.byteorder == ">")
    )


def _result_type(page: TiffPage, count: int) -> str:
    if page.dtype is None:
        raise _unsupported(f"it has samples of {page.bitspersample} bits in the format {page.sampleformat}")
    # A single plane of int16 has the type that Pillow gives it.
    if page.dtype.name == "int16" and count * page.samplesperpixel == 1:
        return "int32"
    return "uint8" if page.dtype == np.bool_ else page.dtype.name


def _wanted(file: TiffFile, decoding: Decoding) -> tuple[list[TiffPage], int]:
    """Return the pages to read and the number of their planes, which are known to be within the limit."""
    pages = [file.pages.first] if decoding.pages is None else _pages(file)
    first = pages[0]
    count = first.imagedepth if decoding.pages is None else _count(file, pages)
    decoding.check_pixels(first.imagelength, first.imagewidth, count, first.samplesperpixel)
    if not _are_alike(pages):
        raise BadImageError(
            f"the {len(pages):,} pages of the TIFF differ in size, bands or type, so they do not form one array. "
            "Save each as a file of its own, or pass mode='RGB' for the first page alone."
        )
    return pages, count


def _orientation(page: TiffPage) -> int:
    return int(page.tags.valueof(ORIENTATION_TAG, 1))


def header(stream: BinaryIO, decoding: Decoding) -> Header:
    """Say what `decode` gives, which is upright."""
    with _opened(stream) as file:
        (page, *_), count = _wanted(file, decoding)
        height, width = page.imagelength, page.imagewidth
        if _orientation(page) in TRANSPOSED:
            height, width = width, height
        if count == 1 and _is_ordinary(page):
            return Header(height, width)
        return Header(height, width, contents=Contents(_result_type(page, count), page.samplesperpixel, count))


def _is_for_pillow(page: TiffPage) -> bool:
    """Tell whether an unchanged page has Pillow's values, which may be inverted, scaled or turned into RGB."""
    is_mixed = page.planarconfig == PLANARCONFIG.CONTIG or page.samplesperpixel == 1
    # Pillow divides the colours by such an alpha, and can read its separate bands only if they are compressed.
    is_premultiplied = page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,) and page.compression != COMPRESSION.NONE
    return (
        page.offset == page.parent.pages.first.offset
        and _is_ordinary(page)
        and (is_mixed or is_premultiplied or page.photometric == PHOTOMETRIC.YCBCR)
    )


def _planes(page: TiffPage, decoding: Decoding) -> Array:
    """Return a page with the axes depth, height, width and bands."""
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise _unsupported(f"it has the compression {getattr(page.compression, 'name', page.compression)}")
    # A tile is decoded whole, however little of it the image covers.
    if page.is_tiled and math.prod(page.chunks) > max(decoding.max_pixels, MAX_PIXELS, page.size):
        raise ValueError(f"its tiles have the shape {page.chunks}")
    # For either fault, tifffile may fill in blanks.
    pieces = list(zip(page.dataoffsets, page.databytecounts, strict=False))
    if len(pieces) < math.prod(page.chunked) and not page.is_contiguous:
        raise ValueError("some of its strips or tiles are not listed")
    if not page.is_contiguous and max(map(sum, pieces)) > page.parent.filehandle.size:
        raise ValueError("the data ends before the last row")
    # The axes are separate bands, depth, height, width and mixed bands. One of the two kinds of band has length 1.
    values = page.asarray(squeeze=False, maxworkers=1)
    return np.moveaxis(values, 0, -1).reshape(*values.shape[1:4], -1)


def _with_gaps(pixels: Array, page: TiffPage) -> Array:
    """Turn the floats that GDAL's tag marks as no data into NaN, in place."""
    text = page.tags.valueof(_NODATA_TAG) if pixels.dtype.kind == "f" else None
    if text is None:
        return pixels
    try:
        nodata = float(str(text).replace(",", "."))
    except ValueError:
        raise ValueError(f"its value for no data is {text!r:.40}, which is not a number") from None
    # The extremes of a type are often written with too few digits, as -3.40282e+38 is.
    largest = float(np.finfo(pixels.dtype).max)
    with np.errstate(over="ignore"):
        is_gap = pixels == pixels.dtype.type(nodata)
    if math.isclose(abs(nodata), largest, rel_tol=1e-5):
        is_gap |= pixels == math.copysign(largest, nodata)
    pixels[is_gap] = np.nan
    return pixels


def decode(data: Bytes, decoding: Decoding, *, leave_to_pillow: bool = True) -> Picture | None:
    """Return the values as stored but for gaps, with the bands last, or None for an ordinary picture of one page."""
    with _opened(io.BytesIO(data.data)) as file:
        pages, count = _wanted(file, decoding)
        first = pages[0]
        if leave_to_pillow and count == 1 and _is_for_pillow(first):
            return None
        dtype = _result_type(first, count)
        if count > sum(page.imagedepth for page in pages):
            values = np.moveaxis(file.series[0].asarray(maxworkers=1).reshape(count, *first.shaped), 1, -1)
            planes = values.reshape(count, first.imagelength, first.imagewidth, -1)
        elif len(pages) == 1:
            planes = _planes(first, decoding)[: 1 if decoding.pages is None else None]
        else:
            planes = np.concatenate([_planes(page, decoding) for page in pages])
        planes = _with_gaps(planes, first)
        pixels = np.moveaxis(upright(np.moveaxis(planes, 0, -1), _orientation(first)), -1, 0)
    count = len(pixels)
    pixels = pixels[..., 0] if pixels.shape[-1] == 1 else pixels
    pixels = pixels[0] if count == 1 else pixels
    return Picture(pixels.astype(dtype, copy=False), count, one_bit=pixels.dtype == np.bool_)
