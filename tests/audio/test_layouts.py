"""Tests what lies beside sounds in their folders: lists of splits, tables of labels, transcripts and other stems."""

import numpy as np
import pytest

import batchwell as bw
from tests.audio.support import as_16_bits, by_pyav, put, pyav_reads, voice, wav
from tests.support import assert_same, refused

SOUND = as_16_bits(voice(4000))


def put_sounds(folder, *names, rate=16_000):
    """Give each file its place among the names, from 1, as its length."""
    for length, name in enumerate(names, 1):
        put(folder / name, wav(SOUND[:length], rate))
    return folder


def lengths(data, field="audio"):
    return [len(sound) for sound in data[:][field]]


@pytest.fixture
def commands(tmp_path):
    put_sounds(tmp_path, *(f"{word}/{word}{n}.wav" for word in ("no", "yes") for n in range(3)), "_noise_/pink.wav")
    put(tmp_path / "testing_list.txt", "yes/yes0.wav\n")
    put(tmp_path / "validation_list.txt", "no/no1.wav\r\nyes/yes1.wav\r\n")
    return tmp_path


def test_lists_divide_class_folders_into_splits(commands):
    splits = {split: bw.open(commands, split=split) for split in ("train", "validation", "test")}
    assert [lengths(data) for data in splits.values()] == [[1, 3, 6], [2, 5], [4]]
    assert [data[:]["label"].tolist() for data in splits.values()] == [[0, 0, 1], [0, 1], [1]]
    assert splits["test"].fields["label"].classes == ("no", "yes")
    assert_same(bw.open(commands, split="noise")[0], {"audio": SOUND[:7, 0], "path": "_noise_/pink.wav"})
    assert lengths(bw.open(commands, split="train", fields=["audio"])) == [1, 3, 6]
    assert len(bw.open(commands, format="folder")) == 7
    put(commands / "lists/train.txt", "no/no0 0\nyes/yes2 1\n")
    assert [lengths(bw.open(commands, split=split)) for split in ("train", "unlisted")] == [[1, 6], [3]]


def test_a_listed_file_that_is_absent_stops_only_its_split(commands):
    (commands / "no/no1.wav").unlink()
    assert len(bw.open(commands, split="train")) == 3
    with pytest.raises(bw.DataError, match=r"no file for 1 of the sounds that 'validation_list.txt' names.*no/no1"):
        bw.open(commands, split="validation")
    with pytest.warns(bw.LayoutWarning, match="no/no1"):
        assert lengths(bw.open(commands, split="validation", missing="drop")) == [5]


@pytest.mark.parametrize(
    ("name", "lines", "cause"),
    [
        ("testlist02.txt", "no/no0.wav\n", "different ways"),
        ("train.txt", "yes/yes0.wav\n", "different ways"),
        ("train.txt", "no/no0.wav 0\nno/no2.wav 1\n", "several labels"),
    ],
)
def test_lists_that_are_no_one_division_of_classes_are_refused(commands, name, lines, cause):
    put(commands / name, lines)
    assert sorted(map(len, refused(commands, cause))) == sorted([lines.count("\n"), 1, 2, 7])


def test_folds_are_no_classes(tmp_path):
    put_sounds(tmp_path, "fold1/a.wav", "fold2/b.wav")
    unlabelled, as_classes = refused(tmp_path, "parts of the data")
    assert list(unlabelled.fields) == ["audio", "path"]
    assert as_classes.fields["label"].classes == ("fold1", "fold2")


def test_folders_are_no_classes_if_a_table_says_otherwise(tmp_path):
    put_sounds(tmp_path, "ann/a.wav", "ann/b.wav", "bob/c.wav")
    put(tmp_path / "labels.csv", "path,label\nann/a.wav,sad\nann/b.wav,glad\nbob/c.wav,sad\n")
    assert refused(tmp_path, "several labels")[0][:]["label"].tolist() == [1, 0, 1]
    put(tmp_path / "labels.csv", "path,label\nann/a.wav,0\nann/b.wav,0\nbob/c.wav,1\n")
    assert bw.open(tmp_path).fields["label"].classes == ("ann", "bob")


@pytest.mark.parametrize("as_pattern", [False, True])
def test_the_training_split_sets_the_rate(tmp_path, as_pattern):
    put_sounds(tmp_path, "train/a/0.wav")
    put_sounds(tmp_path, "test/a/1.wav", "test/a/2.wav", rate=8000)
    source, options = ({"audio": "{split}/a/{id}.wav"}, {"root": tmp_path}) if as_pattern else (tmp_path, {})
    assert_same(bw.open(source, split="train", **options)[0]["audio"], SOUND[:1, 0])
    with pytest.raises(bw.DataError, match="sample_rate=16000"):
        bw.open(source, split="test", **options)[0]


@pytest.mark.parametrize("names", [("a/1.wav", "b/2.wav"), ("1.wav", "2.wav")])
def test_a_split_that_is_opened_by_its_own_path_has_the_rate_of_training(tmp_path, names):
    put_sounds(tmp_path / "train", *names)
    put_sounds(tmp_path / "test", *names, rate=8000)
    with pytest.raises(
        bw.DataError, match=r"test: 'audio' has 8,000 .* 16,000 samples in .*train\. .*sample_rate=16000"
    ):
        bw.open(tmp_path / "test")
    assert lengths(bw.open(tmp_path / "test", sample_rate=16_000)) == [2, 4]
    assert lengths(bw.open(tmp_path / "test", sample_rate=8000)) == [1, 2]


def test_sounds_are_not_held_to_the_rate_of_a_folder_whose_name_is_only_similar(tmp_path):
    put_sounds(tmp_path / "train_birds", "a/1.wav", "b/2.wav")
    put_sounds(tmp_path / "test_frogs", "a/1.wav", "b/2.wav", rate=8000)
    assert bw.open(tmp_path / "test_frogs").fields["audio"].rate == 8000


def test_containers_of_video_that_hold_only_sound_are_sounds(tmp_path):
    put_sounds(tmp_path, "a/x.wav", "b/y.wav", rate=48_000)
    webm = by_pyav(tmp_path / "a/rec.webm", SOUND, 48_000, "libopus")
    by_pyav(tmp_path / "b/rec2.mp4", SOUND, 48_000, "aac")
    for source in (tmp_path, f"{tmp_path}/*/*.*"):
        assert bw.open(source)[:]["path"] == ["a/rec.webm", "a/x.wav", "b/rec2.mp4", "b/y.wav"]
    for data in (bw.open(tmp_path), bw.open(webm), bw.open({"audio": "a/{id}.webm"}, root=tmp_path)):
        np.testing.assert_allclose(data[0]["audio"], pyav_reads(webm)[:, 0], atol=1e-6)
    film = by_pyav(tmp_path / "b/rec2.mp4", voice(16_000), 16_000, "aac", with_picture=True)
    assert "video" in bw.open(film).fields
    refused(tmp_path, "rec2.mp4.* cannot be read as sounds")


def test_a_text_file_beside_each_sound_is_its_text(tmp_path):
    put_sounds(tmp_path, "0.wav", "1.wav")
    put(tmp_path / "0.txt", "\ufeffDéjà vu.\r\n")
    put(tmp_path / "1.txt", "Two\nlines")
    paired = refused(tmp_path, "named as the sounds are")[0]
    assert_same(paired[1], {"audio": SOUND[:2, 0], "text": "Two\nlines", "id": "1"})
    assert next(iter(bw.Loader(paired, 2)))["text"] == ["Déjà vu.", "Two\nlines"]
    put(tmp_path / "1.txt", b"caf\xe9")
    with pytest.raises(bw.DataError, match=r"1\.txt, row 1: the text is not UTF-8"):
        paired[1]


@pytest.mark.parametrize("stems", [("mixture", "vocals"), ("drums", "mixture", "vocals")])
def test_folders_with_the_same_stems_are_offered_as_rows(tmp_path, stems):
    put_sounds(tmp_path, *(f"train/song{song}/{stem}.wav" for song in range(3) for stem in stems))
    by_folder, by_name, _ = refused(tmp_path, "no classes", split="train")
    assert lengths(by_folder.split("train"), "vocals") == [len(stems) * song for song in (1, 2, 3)]
    assert list(by_name.split("train").fields) == ["song0", "song1", "song2", "id"]
