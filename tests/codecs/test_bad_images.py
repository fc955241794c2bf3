"""A file that is damaged, too large or no image is an error of its row."""

import pickle
import struct

import pytest
from PIL import ImageFile

from batchwell import DataError
from tests.codecs.support import FILES, PHOTO, STILLS, encode, noise, png_of
from tests.support import run_python


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("name", sorted(set(STILLS) - {"jpeg with two frames", "tiff lzw"}))
def test_half_a_file_is_an_error_whatever_pillow_is_set_to(name, lenient, monkeypatch, opened):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
    data = FILES[name]
    with pytest.raises(DataError, match=r"row 1: .*truncated or damaged"):
        opened([data, data[: len(data) * 3 // 4]])[:]


@pytest.mark.parametrize("ending", [b"\0" * 5000, b"\xff\xd9"], ids=["zeros", "end marker"])
@pytest.mark.parametrize("name", ["jpeg", "jpeg cmyk"])
def test_a_cut_jpeg_is_an_error_even_when_padded_or_closed(name, ending, decode):
    with pytest.raises(DataError, match="truncated or damaged"):
        decode(FILES[name][:-200] + ending)


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"", "is empty"), (b"<html><body>404", "<html>"), (encode(PHOTO, "EPS"), "%!PS"), (b"P7\nWIDTH", "P7")],
    ids=["empty", "html", "eps", "pam"],
)
def test_other_content_reaches_no_decoder(data, words, decode):
    with pytest.raises(DataError, match=f"row 0: not an image.*{words}"):
        decode(data)


@pytest.mark.parametrize("name", STILLS)
def test_the_pixel_limit_is_exact(name, decode):
    height, width = decode(FILES[name]).shape[:2]
    assert decode(FILES[name], max_pixels=height * width).shape == (height, width, 3)
    if height * width > 1:
        with pytest.raises(DataError, match=f"max_pixels={height * width}"):
            decode(FILES[name], max_pixels=height * width - 1)


def test_huge_images_are_refused_within_a_memory_cap(tmp_path):
    pytest.importorskip("resource")
    jpeg, bmp, gif = FILES["jpeg"], FILES["bmp"], FILES["gif"]
    frame = jpeg.index(b"\xff\xc0") + 5
    webp = encode(noise(9, 7, 4), "WEBP")
    tiff = FILES["tiff"]
    for tag, size in ((256, 53), (257, 37)):
        tiff = tiff.replace(struct.pack("<HHII", tag, 4, 1, size), struct.pack("<HHII", tag, 4, 1, 60000))
    files = [
        jpeg[:frame] + struct.pack(">HH", 60000, 60000) + jpeg[frame + 4 :],
        png_of(b"", 60000, 60000, 3),
        png_of(b"", 60000, 60000, 3, depth=16),
        bmp[:18] + struct.pack("<II", 60000, 60000) + bmp[26:],
        gif[:6] + struct.pack("<HH", 60000, 60000) + gif[10:],
        webp[:24] + (59999).to_bytes(3, "little") * 2 + webp[30:],
        tiff,
    ]
    (tmp_path / "files").write_bytes(pickle.dumps(files))
    code = """
        import pickle, resource, sys
        from pathlib import Path
        from PIL import Image
        from batchwell import DataError
        from tests.codecs.support import dataset_of
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        limit = Image.MAX_IMAGE_PIXELS
        for data in pickle.loads(Path(sys.argv[1]).read_bytes()):
            for mode in ("RGB", "unchanged"):
                try:
                    dataset_of(Path(sys.argv[1]).parent, [data], mode=mode)[0]
                except DataError as error:
                    print(error)
        assert Image.MAX_IMAGE_PIXELS == limit
    """
    printed = run_python(code, tmp_path / "files")
    # From its release 13 on, Pillow's own limit meets the TIFF first.
    assert printed.count("60,000 x 60,000 pixels, over the limit of 100,000,000") >= 2 * (len(files) - 1)
    assert printed.count("max_pixels=") == 2 * len(files)
