import io

import numpy as np
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from batchwell.codecs.image import ImageDecoder
from tests.support import assert_same

COUNT = 6


def picture(row):
    return np.random.default_rng(row).integers(0, 4, (20 + row, 24, 3), np.uint8) * 60


def encoded(pixels, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def files(kind="PNG"):
    return [encoded(picture(row), kind) for row in range(COUNT)]


def masks():
    return [encoded(picture(row)[..., 0]) for row in range(COUNT)]


def as_arrays(contents):
    return [np.frombuffer(content, np.uint8) for content in contents]


def batch_of(data, transforms, **options):
    (batch,) = bw.Loader(data, COUNT, transforms=transforms, seed=3, num_workers=0, **options)
    return batch


class Store:
    """Stands for LMDB, or any store of files by key."""

    def __init__(self, contents, wrap=bytes):
        self.contents, self.wrap = contents, wrap

    def __len__(self):
        return len(self.contents)

    def __getitem__(self, row):
        return {"image": self.contents[row] and self.wrap(self.contents[row]), "label": row}


@pytest.fixture
def folder(tmp_path):
    for row, content in enumerate(files("JPEG")):
        (tmp_path / f"{row}.jpg").write_bytes(content)
    return tmp_path


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, lambda content: np.frombuffer(content, np.uint8)])
def test_pixels_are_pillows(mode, wrap):
    contents = files()[:3] + files("JPEG")[3:]
    batch = batch_of(Store(contents, wrap), {"image": T.Decode(mode)})
    assert_same(batch["image"], [np.asarray(Image.open(io.BytesIO(content)).convert(mode)) for content in contents])


@pytest.mark.parametrize("jpeg", ["exact", "fast"])
@pytest.mark.parametrize("steps", [[T.RandomResizedCrop(4), T.RandomHorizontalFlip()], [T.Resize(4), T.CenterCrop(4)]])
def test_it_is_fused_and_draws_as_an_image_field_does(folder, monkeypatch, steps, jpeg):
    expected = batch_of(bw.open(folder, jpeg=jpeg), {"image": steps}, memory=1)["image"]
    monkeypatch.setattr(ImageDecoder, "decode", None)
    for data in (bw.open(folder, decode=False), Store(files("JPEG"))):
        assert_same(batch_of(data, {"image": [T.Decode(jpeg=jpeg), *steps]})["image"], expected)


def test_rows_of_one_size_and_bytes_that_a_function_makes():
    padded = np.stack([np.frombuffer(content.ljust(3000, b"\0"), np.uint8) for content in files()])
    expected = list(map(picture, range(COUNT)))
    assert_same(batch_of(bw.from_arrays({"x": padded}), {"x": T.Decode()})["x"], expected)
    spelt = [{"x": content.hex()} for content in files()]
    assert_same(batch_of(spelt, {"x": [T.PerSample(bytes.fromhex), T.Decode()]})["x"], expected)


@pytest.mark.parametrize("is_foreign", [False, True])
@pytest.mark.parametrize(
    "transforms",
    [
        {("image", "mask"): [T.Decode(), T.RandomCrop(8), T.RandomHorizontalFlip()]},
        {"image": [T.Decode(), T.RandomCrop(8), T.RandomHorizontalFlip()], "mask": T.Decode()},
    ],
    ids=["one key", "two keys"],
)
def test_a_mask_keeps_its_labels_and_follows_its_image(is_foreign, transforms):
    data = [{"image": image, "mask": mask} for image, mask in zip(files(), masks(), strict=True)]
    batch = batch_of(
        data if is_foreign else bw.from_arrays({"image": as_arrays(files()), "mask": as_arrays(masks())}), transforms
    )
    assert batch["mask"].shape == (COUNT, 8, 8)
    assert_same(batch["mask"], batch["image"][..., 0])


def test_a_palette_is_indices_in_a_mask_and_sizes_must_agree():
    file, image = io.BytesIO(), Image.fromarray(picture(0)).quantize(5)
    image.save(file, "PNG")
    assert_same(batch_of([{"y": file.getvalue()}] * COUNT, {"y": T.Decode("mask")})["y"][0], np.asarray(image))
    data = [{"image": image, "mask": file.getvalue()} for image in files()]
    with pytest.raises(ValueError, match=r"(?i)row 1"):
        batch_of(data, {("image", "mask"): [T.Decode(), T.RandomCrop(8)]})


@pytest.mark.parametrize(
    ("bad", "cause"),
    [(files("JPEG")[2][:-200], "truncated or damaged"), (b"text", "not an image"), (None, "not None")],
    ids=["cut", "text", "absent"],
)
def test_a_bad_row_is_named_and_counts_towards_max_errors(bad, cause):
    data, transforms = Store([*files()[:2], bad, *files()[3:]]), {"image": [T.Decode(), T.Resize((4, 4))]}
    with pytest.raises(bw.DataError, match=f"Field 'image', row 2: .*{cause}"):
        batch_of(data, transforms)
    assert np.flatnonzero(~np.asarray(batch_of(data, transforms, max_errors=1)["valid"])).tolist() == [2]


def test_it_runs_in_worker_processes_and_before_torchvision():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    transforms = {"image": [T.Decode(), v2.Compose([v2.CenterCrop(8), v2.PILToTensor()])]}
    (batch,) = bw.Loader(Store(files()), COUNT, transforms=transforms, num_workers=1)
    assert_same(batch["image"][0], picture(0)[6:14, 8:16].transpose(2, 0, 1))


def test_it_works_in_a_cache(tmp_path):
    data = bw.from_arrays({"image": as_arrays(files())}).cache(
        tmp_path, transforms={"image": [T.Decode(), T.CenterCrop(20)]}
    )
    assert_same(data[0]["image"], picture(0)[:, 2:22])


def test_refusals(folder):
    with pytest.raises(ValueError, match="leave Decode out"):
        bw.Loader(bw.open(folder), 2, transforms={"image": T.Decode()})
    with pytest.raises(ValueError, match="Did you mean 'RGB'"):
        T.Decode("RGBA")
    with pytest.raises(bw.DataError, match=r"row 0: .*over the limit of 100"):
        batch_of(Store(files()), {"image": T.Decode(max_pixels=100)})


def test_decode_takes_a_list_of_bytes():
    pixels, file = np.arange(12, dtype="u1").reshape(2, 2, 3), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    (batch,) = bw.Loader(bw.from_arrays({"image": [file.getvalue()]}), 1, transforms={"image": T.Decode()})
    assert_same(batch["image"][0], pixels)
