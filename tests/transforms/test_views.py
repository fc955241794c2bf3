"""`Views` makes several fields from one, each with draws of its own."""

import numpy as np

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same
from tests.transforms.references import copies, noise, one_batch

IMAGE = noise((10, 12, 3))


def test_views_draw_apart_and_leave_each_other_alone():
    views = {"dark": [T.ColorJitter((0, 0))], "same": [], "one": [T.RandomCrop(3)], "many": [T.RandomCrop(3)]}
    batch = one_batch({"x": copies(IMAGE, 40), "y": np.arange(40)}, T.Views("x", views, repeat={"many": 5}))
    assert set(batch) == {"y", *views}
    assert not batch["dark"].any()
    assert_same(batch["same"], copies(IMAGE, 40))
    assert batch["many"].shape == (40, 5, 3, 3, 3)
    windows = [IMAGE[top : top + 3, left : left + 3].tolist() for top in range(8) for left in range(10)]
    crops = np.concatenate([batch["one"][:, None], batch["many"]], axis=1)
    places = np.array([[windows.index(crop.tolist()) for crop in own] for own in crops])
    assert max((places[:, a] == places[:, b]).mean() for a in range(6) for b in range(a)) < 0.2


def test_views_decode_each_image_once(tmp_path):
    from PIL import Image

    for row in range(4):
        Image.fromarray(noise((30, 40, 3), seed=row)).save(tmp_path / f"{row}.jpg")
    stage = T.Views("image", {"a": [T.RandomResizedCrop(8)], "b": [T.RandomResizedCrop(4)]}, repeat={"b": 8})
    loader = bw.Loader(bw.open(tmp_path), 4, transforms=[stage, {"b": [T.ToFloat()]}], num_workers=0)
    (batch,) = loader
    assert (batch["b"].shape, batch["b"].dtype) == ((4, 8, 4, 4, 3), np.float32)
    assert loader.stats()["bytes_decoded"] == 4 * 30 * 40 * 3
