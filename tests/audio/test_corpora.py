"""Tests that LibriSpeech, Common Voice, ESC-50, UrbanSound8K, LJSpeech and NeMo's manifests open as they lie."""

import csv
import json
import shutil

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.audio.support import as_16_bits, by_pyav, by_soundfile, crops, put, pyav_reads, voice, wav
from tests.support import assert_same, refused

SOUND = as_16_bits(voice(16_000))


@pytest.fixture
def librispeech(tmp_path):
    top = put(tmp_path / "LibriSpeech" / "SPEAKERS.TXT", "; ID | SEX\n").parent
    for split, speaker, chapter in (("train-clean-100", 19, 198), ("train-clean-100", 103, 7), ("dev-clean", 84, 12)):
        ids, folder = [f"{speaker}-{chapter}-{number:04}" for number in range(3)], top / split / f"{speaker}/{chapter}"
        put(folder / f"{speaker}-{chapter}.trans.txt", "".join(f"{name} IT'S {name[-1]}\n" for name in ids[::-1]))
        for number, name in enumerate(ids):
            put(folder / f"{name}.flac", by_soundfile(SOUND[: 4000 * (number + 1)]))
    return top


def test_librispeech_has_texts_speakers_and_splits(librispeech):
    data = bw.open(librispeech, split="train-clean-100")
    assert_same(data[4], {"audio": SOUND[:8000, 0], "text": "IT'S 1", "speaker": 103, "chapter": 7})
    assert_same(bw.open(librispeech / "train-clean-100")[:], data[:])
    assert_same(bw.open(librispeech.parent, split="train-clean-100")[:], data[:])
    assert bw.open(librispeech, split="dev-clean", fields=["path"])[0] == {"path": "dev-clean/84/12/84-12-0000.flac"}
    steps = {"audio": [T.WhisperLogMel(), T.PadToLongest()]}
    loader = bw.Loader(data, batch_sampler=bw.samplers.Buckets("audio", max_items=24_000), transforms=steps)
    assert sorted(frames for batch in loader for frames in batch["audio_shape"][:, 0]) == [25, 25, 50, 50, 75, 75]


def test_librispeech_refuses_an_utterance_that_lacks_a_half(librispeech):
    chapter = librispeech / "dev-clean" / "84" / "12"
    (chapter / "84-12-0001.flac").rename(chapter / "84-12-0009.flac")
    with pytest.raises(bw.DataError, match=r"no transcript for 1 of.*84-12-0009.*no sound file for 1 of.*84-12-0001"):
        bw.open(librispeech, split="dev-clean")
    assert len(bw.open(librispeech, split="train-clean-100")) == 6
    for source, split in ((librispeech, "dev-clean"), (librispeech / "dev-clean", None)):
        with pytest.warns(bw.LayoutWarning, match="84-12-0001"):
            assert bw.open(source, split=split, missing="drop")[:]["text"] == ["IT'S 0", "IT'S 2"]
    put(chapter / "84-12.trans.txt", "84-12-0000 A\nB C\n")
    with pytest.raises(bw.DataError, match=r"84-12\.trans\.txt, line 2"):
        bw.open(librispeech)


@pytest.mark.parametrize("sentences", [['"Stop', "he said", 'now."', "Yes."], ['"All quoted."', "a", "b", "c"]])
def test_common_voice_has_its_splits_and_keeps_its_quotes(tmp_path, sentences):
    first = by_pyav(tmp_path / "en" / "clips" / "0.mp3", SOUND, 48_000, "libmp3lame")
    rows = [f"c{row}\tcommon_voice_en_{row}.mp3\t{text}\t2\t0\t\ten\t\n" for row, text in enumerate(sentences)]
    for row in range(4):
        shutil.copy(first, first.with_stem(f"common_voice_en_{row}"))
    for name, some in {"train": rows, "dev": rows[:2], "test": rows[2:], "validated": rows, "other": []}.items():
        put(
            tmp_path / "en" / f"{name}.tsv",
            "client_id\tpath\tsentence\tup_votes\tdown_votes\tage\tlocale\tsegment\n" + "".join(some),
        )
    for data in (bw.open(tmp_path / "en", split="train"), bw.open(tmp_path / "en" / "validated.tsv")):
        assert data[:]["sentence"] == sentences
        np.testing.assert_allclose(data[3]["audio"], pyav_reads(first)[:, 0], atol=1e-6)
    assert len(bw.open(tmp_path / "en", split="test")) == 2
    assert bw.open(tmp_path / "en", split="dev")[:]["sentence"] == sentences[:2]
    with open(tmp_path / "en" / "resaved.tsv", "w", newline="") as file:
        csv.writer(file, "excel-tab").writerows(line.split("\t")[:3] for line in ["client_id\tpath\tsentence", *rows])
    assert bw.open(file.name)[:]["sentence"] == sentences


@pytest.mark.parametrize("source", ["ESC-50", "ESC-50/meta/esc50.csv", "ESC-50.zip"])
def test_esc_50_opens_by_its_folder_its_table_or_its_zip(tmp_path, source):
    rows = [f"{fold}-100-A-{fold}.wav,{fold},{fold},{name},True,100,A\n" for fold, name in ((1, "dog"), (2, "rain"))]
    put(tmp_path / "ESC-50/meta/esc50.csv", "filename,fold,target,category,esc10,src_file,take\n" + "".join(rows))
    put(tmp_path / "ESC-50/esc50.gif", b"GIF89a")
    for fold in (1, 2):
        put(tmp_path / f"ESC-50/audio/{fold}-100-A-{fold}.wav", wav(SOUND[:fold], 44_100))
    shutil.make_archive(tmp_path / "ESC-50", "zip", tmp_path, "ESC-50")
    data = bw.open(tmp_path / source, fields=["audio", "fold", "target", "category"])
    assert data.fields["category"].classes == ("dog", "rain")
    assert_same(data[1], {"audio": SOUND[:2, 0], "fold": 2, "target": 2, "category": 1})


@pytest.mark.parametrize("source", ["us", "us/metadata/UrbanSound8K.csv", "us.zip"])
def test_urban_sound_has_the_labels_of_its_table(tmp_path, source):
    rows = [(1, 2, "siren"), (2, 1, "siren"), (3, 1, "drilling")]
    lines = "".join(f"{length}-0.wav,{fold},{name}\n" for length, fold, name in rows)
    put(tmp_path / "us/metadata/UrbanSound8K.csv", f"slice_file_name,fold,class\n{lines}")
    for length, fold, _ in rows:
        put(tmp_path / f"us/audio/fold{fold}/{length}-0.wav", wav(SOUND[:length]))
    shutil.make_archive(tmp_path / "us", "zip", tmp_path, "us")
    data = bw.open(tmp_path / source)
    assert data.fields["class"].classes == ("drilling", "siren")
    assert_same(data[1], {"audio": SOUND[:2, 0], "slice_file_name": "2-0.wav", "fold": 1, "class": 1})


def test_a_table_finds_its_sounds_in_the_folders_of_speakers(tmp_path):
    for length, name in enumerate(["ann/a", "ann/b", "bob/c"], 1):
        put(tmp_path / f"{name}.wav", wav(SOUND[:length]))
    put(tmp_path / "labels.csv", "file,label\nc.wav,sad\nb.wav,glad\na.wav,sad\n")
    assert_same(refused(tmp_path, "several labels")[0][0], {"audio": SOUND[:3, 0], "file": "c.wav", "label": 1})


@pytest.mark.parametrize("texts", [['"Printing, in 1', 'the end," he said', '"Yes."'], ["A, b", "C, d", "E, f"]])
@pytest.mark.parametrize("source", [".", "metadata.csv"])
def test_lj_speech_keeps_its_commas_and_quotes(tmp_path, texts, source):
    for row in range(3):
        put(tmp_path / f"wavs/LJ001-000{row}.wav", wav(SOUND[: row + 1]))
    put(tmp_path / "metadata.csv", "".join(f"LJ001-000{row}|{text}|{text}!\n" for row, text in enumerate(texts)))
    data = bw.open(tmp_path / source)
    assert data[:]["text"] == texts
    assert_same(
        data[1], {"audio": SOUND[:2, 0], "id": "LJ001-0001", "text": texts[1], "normalized_text": f"{texts[1]}!"}
    )
    put(tmp_path / "metadata.csv", "".join(f"LJ001-000{row}|{text}\n" for row, text in enumerate(texts)))
    assert bw.open(tmp_path / source)[:]["text"] == texts


def test_lists_with_and_without_numbers_give_a_class_one_label(tmp_path):
    for name in ("Throw/a", "Throw/b", "Bowl/c"):
        put(tmp_path / f"clips/{name}.wav", wav(SOUND))
    train = put(tmp_path / "lists/trainlist01.txt", "Throw/a.wav 1\r\nBowl/c.wav 2\r\n")
    test = put(tmp_path / "lists/testlist01.txt", "Throw/b.wav\r\n")

    def labels():
        return [bw.open(path, root=tmp_path / "clips")[:]["label"].tolist() for path in (train, test)]

    assert labels() == [[1, 2], [1]]
    put(tmp_path / "lists/classInd.txt", "1 Throw\r\n2 Bowl\r\n")
    assert labels() == [[0, 1], [0]]
    assert bw.open(test, root=tmp_path / "clips").fields["label"].classes == ("Throw", "Bowl")


def manifest(tmp_path, *rows):
    path = put(tmp_path / "sounds" / "long.wav", wav(SOUND))
    return put(tmp_path / "a.json", "".join(json.dumps({"audio_filepath": str(path), **row}) + "\n" for row in rows))


def test_a_manifest_cuts_each_row_out_of_its_file(tmp_path):
    rows = [{"offset": 0.29, "duration": 0.5}, {"duration": 0.25}, {"offset": 0.5, "duration": 0.52}]
    path = manifest(tmp_path, *({**row, "text": "a"} for row in rows))
    assert list(bw.open(path).fields) == ["audio", "audio_filepath", "offset", "duration", "text"]
    expected = [SOUND[4640:12_640, 0], SOUND[:4000, 0], SOUND[8000:, 0]]
    assert_same(bw.open(path, fields=["audio"])[:]["audio"], expected)
    assert_same([crop for _, crop in crops(bw.open(path), 4000, 9000)], [sound[:4000] for sound in expected])
    whole = bw.open(tmp_path / "sounds", sample_rate=8000)[0]["audio"]
    assert_same(bw.open(path, sample_rate=8000)[0]["audio"], whole[2320:6320])
    assert_same(bw.open(manifest(tmp_path, rows[0]))[:]["audio"], expected[:1])


@pytest.mark.parametrize("times", [{"offset": 0.5, "duration": 0.7}, {"offset": -1, "duration": 0.1}, {"offset": 1}])
def test_a_row_outside_its_file_is_an_error(tmp_path, times):
    with pytest.raises(bw.DataError, match=r"long\.wav, row 1: the row is to be the seconds"):
        bw.open(manifest(tmp_path, {"duration": 1}, times))[1]
