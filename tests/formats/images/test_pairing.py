"""Patterns derived from lists of paths."""

import pytest

from batchwell.formats.images.pairing import Pairing, class_pattern, pair_patterns


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("images/{id}.jpg", "masks/{id}_mask.png"),
        ("{id}_sat.jpg", "{id}_mask.png"),
        ("a/img_{id}.tif", "b/mask_{id}.tif"),
        ("HR/{id}.png", "LR/X2/{id}x2.png"),
        ("{split}/{label}/{id}.png", "{split}/{label}/{id}_mask.png"),
        ("{split}_images/{id}.png", "{split}_masks/{id}.png"),
        ("x/{split}/{folder}/{id}_x.png", "y/{split}/{folder}/{id}_y_ids.png"),
        ("{{a}} [1]/{id}.png", "b/{id}{{m}}.png"),
        ("{id}/image.png", "{id}/mask.png"),
    ],
)
def test_the_patterns_that_made_the_paths_are_found(first, second):
    rows = [("train", "cat", "1"), ("train", "dog", "20"), ("val", "cat", "31"), ("val", "dog", "4")]
    paths = [[one.format(split=s, label=c, folder=c, id=i) for s, c, i in rows] for one in (first, second)]
    assert pair_patterns(*paths) == [Pairing(first, second, 4, True)]


def test_a_subset_keeps_the_whole_id_and_is_not_complete():
    images = [f"a/{year}_{number}.jpg" for year in (2007, 2008) for number in range(200)]
    assert pair_patterns(images, ["b/2007_3.png", "b/2007_9.png"]) == [Pairing("a/{id}.jpg", "b/{id}.png", 2, False)]


def test_a_star_stands_for_mixed_extensions_unless_it_would_match_a_sidecar():
    images, masks = ["a/1.jpg", "a/2.jpg", "a/3.png"], ["b/1.png", "b/2.png", "b/3.png"]
    assert pair_patterns(images, masks) == [Pairing("a/{id}.*", "b/{id}.png", 3, True)]
    assert pair_patterns(images, masks, others=["a/1.txt"]) == [Pairing("a/{id}.jpg", "b/{id}.png", 2, False)]


def test_files_that_share_no_name_or_have_two_partners_give_no_patterns():
    assert pair_patterns(["a/x.png", "a/y.png"], ["b/p.png", "b/q.png"]) == []
    assert pair_patterns(["a/1.png", "a/2.png"], ["b/p/1.png", "b/q/1.png", "b/q/2.png"]) == []


def test_the_last_folder_that_varies_is_the_label():
    paths = ["train/a/abbey/1.jpg", "val/b/bar/1.jpg", "val/b/bar/old/1.jpg"]
    assert class_pattern(paths) == ("{split}/{folder}/{label}/{id}.jpg", 2)
