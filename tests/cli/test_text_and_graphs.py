"""`check` and `preview` on tokens, chats and graphs."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import batchwell as bw
from batchwell import transforms as T
from tests.formats.records.test_tokens import write_llmc
from tests.tools.samples import drawn_text, write_graphs

WORDS = ["<end>", "the", "cat", "sat", "dog"]


@pytest.fixture
def written(monkeypatch):
    return drawn_text(monkeypatch)


@pytest.fixture
def tokenizer(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(5), strict=True)), "<end>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


def test_single_tokens_are_neither_classes_nor_leaks(batchwell, tmp_path):
    (tmp_path / "corpus").mkdir()
    for split in ("train", "val"):
        write_llmc(tmp_path / f"corpus/web_{split}_000000.bin", [1, 2, 3, 0] * 9)
    report = batchwell("check", "corpus", "--json").json
    assert (list(report["rows"].values()), report["class_counts"], report["shared"]) == ([36, 36], {}, [])
    assert "shared" not in batchwell("check", "corpus").out


def test_a_stream_of_tokens_is_shown_in_runs(batchwell, tmp_path, written, tokenizer):
    write_llmc(tmp_path / "tokens.bin", [1, 2, 3, 0, 77])
    batchwell("preview", "tokens.bin")
    batchwell("preview", "tokens.bin", "--tokenizer", tokenizer)
    assert {"tokens: (5 tokens) 1 2 3 0 77", "tokens: (5 tokens) the cat sat <end> 77"} <= set(written)


@pytest.mark.parametrize("flat", ["false", "true"])
def test_a_recipe_of_sequences(batchwell, tmp_path, written, tokenizer, flat):
    (tmp_path / "corpus.jsonl").write_text('{"text": "the cat sat"}\n{"text": "dog"}\n' * 2)
    (tmp_path / "r.yaml").write_text(f"""
data: corpus.jsonl
map: {{text: [{{Tokenize: {{tokenizer: tokenizer.json, end: 0}}}}]}}
sequences: {{fields: text, length: 6, seed: null}}
train: {{batch_size: 2, transforms: [{{NextToken: {{field: text, flat: {flat}}}}}]}}
""")
    assert batchwell("info", "r.yaml", "--json").json["sample"].startswith("A sample is one sequence of packed")
    assert batchwell("check", "r.yaml", "--json").json["class_counts"] == {}
    batchwell("preview", "r.yaml")
    expected = [
        "input_ids: (6 tokens) the cat sat <end> | dog <end>",
        "labels: (6 tokens) -100 cat sat <end> | -100 <end>",
    ]
    assert [line for line in written if not line.startswith("row")] == expected * 2


def test_a_loader_shows_what_it_has_tokenised(written, tokenizer):
    steps = [T.Tokenize(tokenizer), T.PadToLongest(mask="attention_mask")]
    bw.preview(bw.Loader(bw.from_arrays({"text": ["the cat sat", "dog"]}), 2, transforms={"text": steps}))
    assert written[-2:] == ["text: (3 tokens) dog <end> <end>", "attention_mask: 1 of 3"]


def test_a_long_text_gets_several_lines(written):
    text = " ".join(f"word{number}" for number in range(50))
    bw.preview(bw.from_arrays({"text": [text]}))
    assert " ".join(written[1:]) == f"text: {text}"


def test_a_chat_shows_its_messages_and_its_images(batchwell, tmp_path, written):
    def png(colour, size):
        Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    colours = [(200, 10, 10), (10, 200, 10)]
    question = [{"type": "image", "text": None}, {"type": "text", "text": "What is it?"}]
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": [{"type": "text", "text": "Red"}]},
    ]
    images = [[png(colours[0], (20, 30)), png(colours[1], (20, 10))], []]
    pq.write_table(pa.table({"images": images, "messages": [messages] * 2}), tmp_path / "chats.parquet")
    plain = [{"role": "user", "content": "<image> What is it?"}, {"role": "assistant", "content": "Red"}]
    for name, chat in {"chats": messages, "plain": plain}.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"images": ["a.png", "b.png"], "messages": chat}) + "\n")
    for source in ("chats.jsonl", "plain.jsonl", "chats.parquet"):
        written.clear()
        for command in ("info", "check", "preview"):
            batchwell(command, source)
        assert written[-2:] == ["user: <image> What is it?", "assistant: Red"]
    with Image.open("preview.png") as picture:
        assert all((np.asarray(picture) == colour).all(axis=2).sum() > 1000 for colour in colours)


def test_concatenated_graphs_are_shown_one_by_one(tmp_path, written):
    path = write_graphs(tmp_path / "graphs.h5")[0]
    offsets = {"x": "ptr", "edge_index": "edge_ptr"}
    graphs = bw.open(path, fields=["x", "edge_index", "y"], offsets=offsets, axes={"edge_index": "cn"})
    joined = bw.preview(bw.Loader(graphs, 3, transforms=T.Concatenate(["x"], indices={"edge_index": "x"})))
    assert [line for line in written if line.endswith("edges")] == ["2 edges", "1 edges", "3 edges"]
    np.testing.assert_array_equal(joined, bw.preview(graphs))
