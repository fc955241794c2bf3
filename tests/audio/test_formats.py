"""Tests that every format which finds images finds sounds too."""

import io
import json
import tarfile
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.audio.support import as_16_bits, by_pyav, by_soundfile, crops, put, voice, wav
from tests.formats.records.samples import image_file, pixels
from tests.formats.tfds import writers
from tests.remote.conftest import root, server  # noqa: F401 (fixtures)
from tests.support import assert_same, refused, run_python, write_hdf5

SOUNDS = [as_16_bits(voice(800 + 100 * row, 8000, seed=row)) for row in range(4)]
FILES = [wav(sound, 8000) for sound in SOUNDS]
NAMES = ["cat/0.wav", "cat/1.wav", "dog/2.wav", "dog/3.wav"]


def folder(top):
    for name, content in zip(NAMES, FILES, strict=True):
        put(top / "set" / name, content)
    return top / "set"


def tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def zipped(top):
    with zipfile.ZipFile(top / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in zip(NAMES, FILES, strict=True):
            archive.writestr(name, content)
    return top / "set.zip"


def parquet(top, columns, **options):
    pq.write_table(pa.table(columns), top / "a.parquet", **options)
    return top / "a.parquet"


def hdf5(top):
    with h5py.File(top / "a.h5", "w") as file:
        file.create_dataset("audio", (4,), h5py.vlen_dtype(np.uint8))[:] = [np.frombuffer(f, np.uint8) for f in FILES]
    return top / "a.h5"


def shard(top):
    members = {f"{row}.{end}": data for row in range(4) for end, data in (("cls", b"1"), (NAMES[0][-3:], FILES[row]))}
    return tar(top / "shard-000.tar", members)


def described(top):
    put(folder(top) / "metadata.csv", "file_name,text\n" + "".join(f"{name},a word\n" for name in NAMES))
    return top / "set"


SOURCES = {
    "folder": folder,
    "glob": lambda top: f"{folder(top)}/*/*.wav",
    "files": lambda top: [folder(top) / name for name in NAMES],
    "list": lambda top: put(folder(top) / "list.txt", "".join(f"{name} 1\n" for name in NAMES)),
    "csv": lambda top: put(folder(top) / "a.csv", "audio,label\n" + "".join(f"{name},x\n" for name in NAMES)),
    "stems": lambda top: put(folder(top) / "a.csv", "id,label\n" + "".join(f"{name[:-4]},x\n" for name in NAMES)),
    "jsonl": lambda top: put(folder(top) / "a.jsonl", "".join(json.dumps({"wav": name}) + "\n" for name in NAMES)),
    "metadata": described,
    "zip": zipped,
    "tar of a folder": lambda top: tar(top / "set.tar", dict(zip(NAMES, FILES, strict=True))),
    "shard": shard,
    "parquet": lambda top: parquet(top, {"audio": FILES}, compression="none", use_dictionary=False),
    "parquet groups": lambda top: parquet(top, {"audio": FILES}, row_group_size=2),
    "parquet of paths": lambda top: parquet(folder(top), {"audio_path": NAMES}),
    "arrow": lambda top: pa.table({"audio": [{"bytes": data, "path": None} for data in FILES]}),
    "tfrecord": lambda top: put(top / "a.tfrecord", writers.tfrecord([writers.example({"audio": [f]}) for f in FILES])),
    "hdf5": hdf5,
}


def assert_are_the_sounds(source, **options):
    data = bw.open(source, fields=["audio"], **options)
    assert data.fields["audio"] == bw.Field(np.dtype("f4"), (None,), "t", "audio", rate=8000)
    assert_same(next(iter(bw.Loader(data, 4)))["audio"], [sound[:, 0] for sound in SOUNDS])
    starts = [sound[:800, 0] for sound in SOUNDS]
    assert_same([crop for _, crop in crops(data, 800, 400, memory="1MiB")], starts)
    (batch,) = bw.Loader(data, 4, transforms={"audio": [T.CenterClip(800)]}, memory=4096)
    assert_same(list(batch["audio"]), [sound[50 * row :][:800, 0] for row, sound in enumerate(SOUNDS)])
    assert bw.open(source, fields=["audio"], sample_rate=16_000, channels=2, **options)[1]["audio"].shape == (1800, 2)
    assert bw.open(source, fields=["audio"], decode=False, **options)[2]["audio"].tobytes() == FILES[2]


@pytest.mark.parametrize("name", SOURCES)
def test_each_format_finds_sounds(tmp_path, name):
    source = SOURCES[name](tmp_path)
    assert ("wav" if name == "shard" else "audio") in bw.open(source).fields
    assert_are_the_sounds(source)


def test_patterns_find_sounds_by_name_or_by_content(tmp_path):
    assert_are_the_sounds({"audio": "{label}/{id}.wav"}, root=folder(tmp_path))
    for row, content in enumerate(FILES):
        put(tmp_path / f"{row}.take", content)
    assert_are_the_sounds({"audio": "{id}.take"}, root=tmp_path)


@pytest.mark.parametrize("name", ["folder", "shard", "zip", "parquet groups"])
def test_buckets_hold_sounds(root, server, name):  # noqa: F811
    assert_are_the_sounds(f"s3://b/{SOURCES[name](root).name}")


def test_a_crop_of_a_long_remote_sound_fetches_a_part(root, server):  # noqa: F811
    sound = np.random.default_rng(0).integers(-999, 999, (8_000_000, 1)) / 32768
    put(root / "set" / "a.wav", wav(sound))
    (batch,) = bw.Loader(bw.open("s3://b/set"), 1, transforms={"audio": [T.CenterClip(1000)]}, memory="4MiB")
    np.testing.assert_array_equal(batch["audio"][0], sound[3_999_500:4_000_500, 0])
    assert server.bytes < len(sound)


def test_class_folders_give_labels_and_splits(tmp_path):
    for split in ("train", "test"):
        for name, content in zip(NAMES, FILES, strict=True):
            put(tmp_path / split / name, content)
    put(tmp_path / "train" / "cat" / "cover.jpg", image_file(pixels(0), "JPEG"))
    data = bw.open(tmp_path, split="test")
    assert list(data.fields) == ["audio", "label", "path"]
    assert data.fields["label"].classes == ("cat", "dog")
    assert data[:]["label"].tolist() == [0, 0, 1, 1]


def test_a_folder_of_two_kinds_is_refused_until_one_is_chosen(tmp_path):
    for name in NAMES:
        put(folder(tmp_path) / name.replace("wav", "png"), image_file(pixels(0)))
    refused(tmp_path / "set", "named as the images are")
    assert list(bw.open(tmp_path / "set", fields=["audio", "label"]).fields) == ["audio", "label"]
    assert "image" in bw.open(tmp_path / "set", format="folder").fields


def test_labels_beside_flat_sounds_are_not_left_out(tmp_path):
    for row, content in enumerate(FILES):
        put(tmp_path / f"{row}.wav", content)
    np.save(tmp_path / "labels.npy", np.arange(4))
    refused(tmp_path, r"labels\.npy")
    (tmp_path / "labels.npy").unlink()
    put(tmp_path / "labels.csv", "file,label\n" + "".join(f"{row}.wav,x\n" for row in range(4)))
    assert list(refused(tmp_path, "labels of the sounds")[0].fields) == ["audio", "file", "label"]


def test_a_table_may_name_several_columns_of_sounds(tmp_path):
    rows = "".join(f"{noisy},{clean}\n" for noisy, clean in zip(NAMES, NAMES[::-1], strict=True))
    *_, both = refused(put(folder(tmp_path) / "a.csv", "noisy,clean\n" + rows), "all name sounds")
    assert_same([both[0]["audio"], both[0]["clean"]], [SOUNDS[0][:, 0], SOUNDS[3][:, 0]])
    named = bw.open(tmp_path / "set" / "a.csv", kinds={"noisy": "audio", "clean": "audio"})
    assert [field.kind for field in named.fields.values()] == ["audio", "audio"]


def test_missing_sounds_are_refused_but_a_mere_mention_is_text(tmp_path):
    (plain,) = refused(put(tmp_path / "a.csv", "audio,n\na.wav,1\nb.wav,2\n"), "2 of 2 sounds are missing")
    assert plain[0]["audio"] == "a.wav"
    for heading, cell in (("url", "https://example.org/a.mp4"), ("path", "src/index.ts"), ("note", "see a.wav")):
        assert bw.open(put(tmp_path / "b.csv", f"{heading},n\n{cell},1\n{cell},2\n"))[1][heading] == cell


def test_a_shard_may_mix_the_extensions_of_sound(tmp_path):
    data = bw.open(tar(tmp_path / "shard-000.tar", {"0.wav": FILES[0], "1.flac": by_soundfile(SOUNDS[1], 8000)}))
    assert_same(data[:]["audio"], [sound[:, 0] for sound in SOUNDS[:2]])


def test_kinds_marks_any_other_bytes(tmp_path):
    path = tar(tmp_path / "shard-000.tar", {f"{row}.take": content for row, content in enumerate(FILES)})
    assert bw.open(path)[0]["take"].tobytes() == FILES[0]
    assert_same(bw.open(path, kinds={"take": "audio"})[0]["take"], SOUNDS[0][:, 0])


def test_bytes_that_start_as_a_recording_by_chance_stay_bytes(tmp_path):
    bases = [b"G" * 400, b"ACGT" * 90, b"TTGA" * 80]
    assert bw.open(parquet(tmp_path, {"bases": bases}))[0]["bases"].tobytes() == bases[0]
    grey = write_hdf5(tmp_path / "a.h5", {"x": np.full((3, 784), ord("G"), np.uint8)})
    assert bw.open(grey).fields["x"].kind is None


def test_hugging_faces_declared_rate_is_the_fields(tmp_path):
    feature = {"speech": {"_type": "Audio", "sampling_rate": 16_000}}
    cells = [{"bytes": FILES[0], "path": "0.wav"}, {"bytes": None, "path": NAMES[1]}]
    table = pa.table({"speech": cells}, metadata={"huggingface": json.dumps({"info": {"features": feature}})})
    pq.write_table(table, path := folder(tmp_path) / "a.parquet")
    assert list(bw.open(path).fields) == ["speech"]
    assert bw.open(path).fields["speech"].rate == 16_000
    assert [len(sound) for sound in bw.open(path)[:]["speech"]] == [1600, 1800]
    assert_same(bw.open(path, sample_rate=8000)[1]["speech"], SOUNDS[1][:, 0])


def test_the_command_line_has_the_options(tmp_path):
    code = "from batchwell.cli import main; main()"
    printed = run_python(code, "info", folder(tmp_path), "--sample-rate", "22050", "--channels", "2")
    assert "float32 (None, 2) tc audio at 22050 a second" in " ".join(printed.split())
    assert "Skipped" not in printed


def test_a_recipe_passes_the_options_and_the_transforms(tmp_path):
    text = f"""
data: {{source: {folder(tmp_path)}, sample_rate: 16000, channels: 1}}
train:
  batch_size: 4
  transforms:
    audio: [{{WhisperLogMel: {{pad_to: 3200}}}}, {{TimeMasking: 3}}, {{FrequencyMasking: 9}}]
"""
    (batch,) = bw.Recipe.load(put(tmp_path / "recipe.yaml", text)).loader("train")
    assert batch["audio"].shape == (4, 20, 80)


@pytest.mark.parametrize(
    "option", [{"sample_rate": 0}, {"sample_rate": 1.5}, {"channels": 3}, {"fps": 0}, {"fps": "x"}]
)
def test_bad_options_are_refused(tmp_path, option):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(option))} must be"):
        bw.open(folder(tmp_path), **option)


@pytest.mark.parametrize("name", ["folder", "list", "csv", "zip", "shard", "parquet", "arrow", "tfrecord", "hdf5"])
def test_the_same_formats_find_videos(tmp_path, monkeypatch, name):
    film = by_pyav(tmp_path / "film.mp4", voice(4000), 8000, "aac", with_picture=True).read_bytes()
    monkeypatch.setitem(globals(), "FILES", [film] * 4)
    monkeypatch.setitem(globals(), "NAMES", [path.replace("wav", "mp4") for path in NAMES])
    data = bw.open(SOURCES[name](tmp_path), fps=20)
    (field,) = (field for field, description in data.fields.items() if description.kind == "video")
    assert data[3][field].shape == (10, 32, 32, 3)
    sounds = bw.open(SOURCES[name](tmp_path), kinds={field: "audio"})
    assert sounds[3][field].shape == (4000,)
