"""Path patterns: which files become rows, how they pair, and what their names and contents give."""

import pickle
import random
import re
import shlex
import time

import numpy as np
import pytest
from PIL import Image, ImageOps

import batchwell as bw
from batchwell import transforms as T
from batchwell.formats.patterns.matching import _expression
from tests.support import COMMAND, assert_same, refused, run_python

MASK = {"mask": "mask"}


def pictures(root, values, mode="L"):
    """Write a picture at each path, filled with its value. Paths in a list are numbered from 1."""
    for path, value in values.items() if isinstance(values, dict) else zip(values, range(1, 256), strict=False):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new(mode, (6, 4), value).save(root / path)
    return root


def dropping(patterns, root, count=r"\d+"):
    with pytest.warns(bw.LayoutWarning, match=f"{count} of the files have no partner"):
        return bw.open(patterns, root=root, missing="drop")


def corners(data, field):
    return [int(np.ravel(sample)[0]) for sample in data[:][field]]


@pytest.fixture
def cityscapes(tmp_path):
    rows = [("train", "ulm", 10), ("train", "ulm", 9), ("train", "aachen", 11), ("val", "lindau", 12)]
    for split, city, number in rows:
        name = f"{split}/{city}/{city}_0_{number}"
        pictures(tmp_path, {f"left/{name}_left.png": number, f"gt/{name}_ids.png": number + 100, f"gt/{name}_c.png": 0})
    return {"image": "left/{split}/{city}/{id}_left.png", "mask": "gt/{split}/{city}/{id}_ids.png"}


def test_files_pair_by_their_names_which_are_fields_and_splits(tmp_path, cityscapes):
    data = bw.open(cityscapes, root=tmp_path, kinds=MASK)
    assert (data.splits, list(data.fields)) == (("train", "val"), ["image", "mask", "city", "id"])
    assert data.fields["city"].classes == ("aachen", "lindau", "ulm")
    train = pickle.loads(pickle.dumps(data.split("train")))
    assert (corners(train, "image"), corners(train, "mask")) == ([11, 9, 10], [111, 109, 110])
    assert_same(train.select("city", "id")[:], {"city": [0, 2, 2], "id": ["aachen_0_11", "ulm_0_9", "ulm_0_10"]})
    (batch,) = bw.Loader(train, 3, transforms={("image", "mask"): [T.RandomCrop(3)]})
    assert (batch["image"].shape, batch["mask"].shape) == ((3, 3, 3, 3), (3, 3, 3))


def test_a_split_without_partners_spoils_only_itself(tmp_path, cityscapes):
    pictures(tmp_path, ["left/test/bonn/bonn_0_1_left.png"])
    assert len(bw.open(cityscapes, root=tmp_path, split="train+val")) == 4
    with pytest.raises(bw.DataError, match=r"no partner.*left/test/bonn/bonn_0_1_left\.png"):
        bw.open(cityscapes, root=tmp_path, split="test")
    assert dropping(cityscapes, tmp_path, 1).splits == ("train", "val")


def test_a_file_belongs_to_the_last_pattern_that_matches_it(tmp_path):
    pictures(tmp_path, {"b/2.png": 2, "b/2_mask.png": 12, "b/10.png": 3, "b/10_mask.png": 13, "b/.2.png": 0})
    patterns = {"image": "{label}/{id}.png", "mask": "./{label}/{id}_mask.png"}
    data = bw.open(patterns, root=tmp_path, kinds=MASK)
    assert (corners(data, "image"), corners(data, "mask"), data[:]["id"]) == ([2, 3], [12, 13], ["2", "10"])
    with pytest.raises(bw.DataError, match="matches more files first"):
        bw.open(dict(reversed(patterns.items())), root=tmp_path)


@pytest.mark.parametrize("alone", ["x/c.png", "y/c.png"])
def test_a_file_with_no_partner_is_named_or_dropped(tmp_path, alone):
    pictures(tmp_path, {"x/a.png": 1, "y/a.png": 11, alone: 0, "x/d.png": 2, "y/d.png": 12})
    patterns = {"x": "x/{id}.png", "y": "y/{id}.*"}
    with pytest.raises(bw.DataError, match=f"no partner.*'{alone}'.*missing='drop'"):
        bw.open(patterns, root=tmp_path)
    data = dropping(patterns, tmp_path, 1)
    assert (corners(data, "x"), corners(data, "y")) == ([1, 2], [11, 12])


@pytest.mark.parametrize("seed", range(3))
def test_three_patterns_keep_exactly_the_rows_that_all_have(tmp_path, seed):
    keys = [(group, number) for group in "ab" for number in range(12)]
    kept = [set(random.Random(seed * 3 + place).sample(keys, 18)) for place in range(3)]
    for form, some in zip(["x/{}/{}.png", "y/{1}-{0}.png", "{}/z{}.png"], kept, strict=True):
        pictures(tmp_path, {form.format(*key): keys.index(key) for key in some})
    data = dropping({"x": "x/{g}/{n}.png", "y": "y/{n}-{g}.png", "z": "{g}/z{n}.png"}, tmp_path)
    expected = [keys.index(key) for key in sorted(set.intersection(*kept))]
    assert [corners(data, name) for name in "xyz"] == [expected] * 3
    assert (data[:]["g"] * 12 + data[:]["n"]).tolist() == expected


def test_rows_may_share_a_partner_but_a_row_has_only_one(tmp_path):
    pictures(tmp_path, {"p1/s1.png": 1, "p1/s2.png": 2, "p2/s1.png": 3, "p1/map.png": 10, "p2/map.png": 20})
    patterns = {"slice": "{patient}/s{number}.png", "map": "{patient}/map.png"}
    assert corners(bw.open(patterns, root=tmp_path), "map") == [10, 10, 20]
    with pytest.raises(bw.DataError, match=r"'p1/s1\.png', 'p1/s2\.png' all match.*put it first"):
        bw.open(dict(reversed(patterns.items())), root=tmp_path)


def test_names_follow_the_label_rules(tmp_path):
    pictures(tmp_path, ["07/cat/1.5/003.png", "12/dog/2/004.png"])
    patterns = {"image": "{patient}/{label}/{dose}/{id}.png"}
    found = bw.open(patterns, root=tmp_path, fields=["patient", "label", "dose", "id"])[:]
    assert_same(found, {"patient": [7, 12], "label": [0, 1], "dose": [1.5, 2.0], "id": ["003", "004"]})
    found = bw.open(patterns, root=tmp_path, text="patient", classes=["dog", "cat"])[:]
    assert (found["patient"], found["label"].tolist()) == (["07", "12"], [1, 0])
    with pytest.raises(bw.DataError, match=r"07/cat/1\.5/003\.png: 'cat' in 'label' is not one of"):
        bw.open(patterns, root=tmp_path, classes={"label": ["dog"]})


@pytest.mark.parametrize(
    ("pattern", "paths", "labels"),
    [
        ("{label}_{id}.png", ["great_dane_1.png", "pug_2.png"], ("great_dane", "pug")),
        ("{id}_{label}.png", ["1_great_dane.png", "2_pug.png"], ("great_dane", "pug")),
        ("{id}_{label}/x.png", ["1_great_dane/x.png", "2_pug/x.png"], ("great_dane", "pug")),
        ("{label}/{label}_{id}.png", ["a_b/a_b_x_y.png", "c/c_z.png", "d/c_z.png"], ("a_b", "c")),
        ("**/{label}/{id}.png", ["a/1.png", "x/y/b/2.png"], ("a", "b")),
        ("{{v2}} [a]+/{label}/*.png", ["{v2} [a]+/a/1.png", "{v2} [a]+/b/1.png"], ("a", "b")),
    ],
)
def test_forms_of_pattern(tmp_path, pattern, paths, labels):
    data = bw.open({"image": pattern}, root=pictures(tmp_path, paths))
    assert (data.fields["label"].classes, data[:]["label"].tolist(), corners(data, "image")) == (labels, [0, 1], [1, 2])


def test_a_name_that_divides_in_two_ways_is_refused_with_both_marks(tmp_path):
    stems = ["x/ann_left_eye", "x/bob_nose", "y/ann_left_eye", "y/bob_nose"]
    pictures(tmp_path, [f"lab-b-may/{stem}.png" for stem in stems])
    patterns = {name: f"{{site}}-{{month}}/{name}/{{who}}_{{what}}.png" for name in "xy"}
    readings = refused(
        patterns, "'lab-b' or 'lab'", root=tmp_path, fields={"person": "who", "site": "site"}, text="site"
    )
    assert [data.fields["person"].classes for data in readings] == [("ann", "bob"), ("ann_left", "bob")]
    assert [data[0]["site"] for data in readings] == ["lab", "lab-b"]


@pytest.mark.parametrize("greedy", [True, False])
def test_many_wildcards_divide_a_name_as_a_plain_expression_does(greedy):
    rng, lazy = random.Random(0), "" if greedy else "?"
    plain = {
        "{a}_{b}-*_{c}": f"(?P<a>.+{lazy})_(?P<b>.+{lazy})-.*{lazy}_(?P<c>.+{lazy})",
        "x{a}{b:longest}_*-": "x(?P<a>.+?)(?P<b>.+)_.*?-",
    }
    for part, expression in plain.items():
        compiled = _expression(part, {}, greedy)
        for name in ("".join(rng.choices("x_-", k=rng.randint(3, 12))) for _ in range(2000)):
            found, expected = compiled.fullmatch(name), re.fullmatch(expression, name)
            assert (found and found.groups()) == (expected and expected.groups())


def test_a_long_name_that_nearly_matches_is_passed_over_quickly(tmp_path):
    pictures(tmp_path, ["_" * 240 + ".bmp", "1_2_3_4_5_6_7_8.png"])
    start = time.process_time()
    assert len(bw.open({"image": "{a}_{b}_{c}_{d}_{e}_{f}_{g}_{h}.png"}, root=tmp_path)) == 1
    assert time.process_time() - start < 5


def test_patterns_start_at_the_working_folder_or_are_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(pictures(tmp_path, ["a/1.png"]))
    opened = [bw.open({"image": "a/{id}.png"}), bw.open({"image": tmp_path / "a/{id}.png"}, root="a")]
    monkeypatch.chdir("a")
    assert [data.with_source().fields["file"].classes for data in opened] == [(str(tmp_path / "a/1.png"),)] * 2
    assert [corners(data, "image") for data in opened] == [[1], [1]]


@pytest.mark.parametrize(
    ("patterns", "error", "words"),
    [
        ({"x": "images/{id}.jpg"}, bw.DataError, r"no file matches.*it finds 'images/a\.png'"),
        ({"x": "imgs/{id}.png"}, bw.DataError, "at its part 'imgs'.*it finds 'images/'"),
        ({"x": "images/{id}.png", "y": "masks/{id}.png"}, bw.DataError, r"no partner.*'images/a\.png'.*Mend"),
        ({"x": "images/*.png", "y": "masks/*.png"}, ValueError, "shares no name"),
        ({"x": "images/{id.png"}, ValueError, "has '{'"),
        ({"id": "images/{id}.png"}, ValueError, "both a field and a name"),
        ({"x": "**/a/**/b/**/*.png"}, ValueError, "more than 2 times"),
        ({"x": "{a}{b}{c}{d}{a}.png"}, ValueError, "repeats a name"),
        ({"x": "images/"}, ValueError, "must end in a file's name"),
        ({"x": "{id}.doc"}, bw.DataError, r"notes\.doc.*not an image.*decode=False"),
        ({"x": np.zeros(3)}, TypeError, "from_arrays"),
    ],
)
def test_bad_patterns_say_what_is_wrong(tmp_path, patterns, error, words):
    (pictures(tmp_path, ["images/a.png", "masks/a_mask.png"]) / "notes.doc").write_text("hello")
    with pytest.raises(error, match=words):
        bw.open(patterns, root=tmp_path)


def test_a_loop_of_links_is_refused(tmp_path):
    (pictures(tmp_path, ["a/1.png"]) / "a/up").symlink_to(tmp_path)
    with pytest.raises(bw.DataError, match="loop"):
        bw.open({"image": "**/{id}.png"}, root=tmp_path)


def test_a_npy_file_for_each_sample(tmp_path):
    rng = np.random.default_rng(0)
    arrays = [rng.random((3, 4), "f4"), np.asfortranarray(rng.random((3, 4), "f4")), rng.random((3, 4)).astype(">f4")]
    for number, array in enumerate(arrays):
        np.save(tmp_path / f"x{number}.npy", array)
        np.save(tmp_path / f"y{number}.npy", np.arange(number, dtype="u1" if number else "i2"))
    data = bw.open({"x": "x{id}.npy", "y": "y{id}.npy"}, root=tmp_path)
    (batch,) = bw.Loader(data, 3)
    np.testing.assert_array_equal(batch["x"], np.stack(arrays).astype("f4"), strict=True)
    assert_same(batch["y"], [np.arange(count, dtype="i2") for count in range(3)])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(b""), "start as a .npy file"),
        (lambda path: np.save(path, np.array([{}])), "only numbers"),
    ],
)
def test_a_bad_array_file_spoils_only_its_row(tmp_path, spoil, words):
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", np.full(4, number))
    spoil(tmp_path / "0.npy")
    data = bw.open({"x": "{id}.npy"}, root=tmp_path)
    assert data[1:]["x"][:, 0].tolist() == [1, 2]
    with pytest.raises(bw.DataError, match=rf"0\.npy, row 0.*{words}"):
        data[0]


@pytest.mark.parametrize("other", [np.zeros((2, 2), "f4"), np.full(2, 2**60 + 1)])
def test_arrays_that_cannot_share_a_field_are_both_named(tmp_path, other):
    np.save(tmp_path / "a.npy", np.zeros(2, "f4"))
    np.save(tmp_path / "b.npy", other)
    with pytest.raises(bw.DataError, match=r"b\.npy.*a\.npy.*cannot share"):
        bw.open({"x": "{id}.npy"}, root=tmp_path)


@pytest.mark.parametrize(
    ("size", "orientation", "drawn_on", "is_clear"),
    [
        ((6, 4), 6, "upright", True),
        ((6, 4), 3, "tagged", True),
        ((6, 4), 6, "stored", False),
        ((4, 4), 6, "upright", False),
        ((6, 4), 3, "stored", False),
    ],
)
@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_turned_photograph_never_silently_misses_its_mask(tmp_path, size, orientation, drawn_on, is_clear, is_zipped):
    def opened(**options):
        photo, mask = {"photo": "{id}_photo.png"}, {"mask": "{id}_mask.png"}
        if is_zipped:
            return bw.zip(*(bw.open(pattern, root=tmp_path, **options) for pattern in (mask, photo)))
        return bw.open(photo | mask, root=tmp_path, **options)

    tags = Image.Exif()
    tags[274] = orientation
    stored = Image.frombytes("L", size, bytes(range(24)))
    stored.save(tmp_path / "a_photo.png", exif=tags)
    mask = ImageOps.exif_transpose(Image.open(tmp_path / "a_photo.png")) if drawn_on == "upright" else stored
    mask.save(tmp_path / "a_mask.png", exif=tags if drawn_on == "tagged" else b"")
    options = {}
    if not is_clear:
        with pytest.raises(bw.DataError, match=r"a_photo\.png.*a_mask\.png.*exif=False.*exif=True"):
            list(bw.Loader(opened(), 1, transforms={("photo", "mask"): [T.Resize((2, 2))]}))
        options = {"exif": drawn_on == "upright"}
    row = opened(**options)[0]
    assert_same(row["photo"][..., 0], row["mask"])


def test_patterns_in_a_recipe_and_on_the_command_line(tmp_path, cityscapes):
    lines = "".join(f"\n    {name}: '{pattern}'" for name, pattern in cityscapes.items())
    (tmp_path / "r.yaml").write_text(f"data:\n  source:{lines}\n  kinds: {{mask: mask}}\nval: {{split: val}}\n")
    assert corners(bw.Recipe.load(tmp_path / "r.yaml").dataset("val"), "mask") == [112]
    words = [f"{name}={pattern}" for name, pattern in cityscapes.items()]
    said = run_python(COMMAND, "info", *words, *shlex.split(f"--root {tmp_path}"))
    data = eval(next(line for line in said.splitlines() if "bw.open(" in line))
    assert corners(data, "image") == [11, 9, 10]
