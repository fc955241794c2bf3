"""Tests `Tokenize` and padding against the tokenizer's own calls."""

import pickle

import numpy as np
import pytest

import batchwell as bw
from batchwell import transforms as T
from tests.support import assert_same, calls_of

tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")

TEXTS = ["the cat sat on the mat", "", "a dog", "naïve café 🐈 [SEP] and the other one " * 3, "the end"]
DATA = bw.from_arrays({"text": TEXTS})


def trained(vocabulary=300):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(TEXTS, vocabulary, 1, False, ["[PAD]", "[CLS]", "[SEP]"])
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    return backend


def wrapper(**options):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=trained(), pad_token="[PAD]", **options)


def ids_of(*steps):
    return [row.tolist() for row in next(iter(bw.Loader(DATA, 5, transforms={"text": list(steps)}, output="text")))]


@pytest.mark.parametrize("options", [{}, {"truncation_side": "left"}, {"split_special_tokens": True}])
@pytest.mark.parametrize(("max_length", "special"), [(None, True), (6, True), (6, False)])
def test_ids_equal_the_tokenizers_own(options, max_length, special):
    tokenizer = wrapper(**options)
    tokenizer(TEXTS, padding="max_length", truncation=True, max_length=4)
    step = pickle.loads(pickle.dumps(T.Tokenize(tokenizer, max_length=max_length, special=special, end=7)))
    expected = tokenizer(TEXTS, truncation=bool(max_length), max_length=max_length, add_special_tokens=special)
    assert ids_of(step) == [[*ids, 7] for ids in expected["input_ids"]]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {"padding": True}),
        ({"multiple": 8, "side": "left"}, {"padding": True, "pad_to_multiple_of": 8, "padding_side": "left"}),
        ({"length": 5}, {"padding": "max_length", "max_length": 5, "truncation": True}),
    ],
)
def test_padding_equals_the_tokenizers_own(ours, theirs):
    tokenizer, padding = wrapper(), T.PadToLongest(mask="attention_mask", **ours)
    expected = tokenizer(TEXTS, add_special_tokens=False, **theirs)
    plain_call = T.PerBatch(lambda texts: tokenizer(texts, add_special_tokens=False)["input_ids"])
    for step in (T.Tokenize(tokenizer, special=False), plain_call):
        batch = bw.Loader(DATA.rename({"text": "input_ids"}), 5, transforms={"input_ids": [step, padding]}).batch(
            range(5)
        )
        assert {name: values.tolist() for name, values in batch.items()} == {name: expected[name] for name in batch}
        assert batch["attention_mask"].dtype == np.int64


def test_fields_under_a_tuple_key_share_a_length():
    data = bw.from_arrays(
        {"chosen": [np.arange(1, 3), np.arange(1, 2)], "rejected": [np.arange(1, 2), np.arange(1, 5)]}
    )

    def padded(**options):
        steps = {("chosen", "rejected"): T.PadToLongest({"rejected": -100}, **options)}
        return {name: values.tolist() for name, values in bw.Loader(data, 2, transforms=steps).batch([0, 1]).items()}

    rows = {"chosen": [[1, 2, 0, 0], [1, 0, 0, 0]], "rejected": [[1, -100, -100, -100], [1, 2, 3, 4]]}
    assert padded() == rows | {"chosen_shape": [[2], [1]], "rejected_shape": [[1], [4]]}
    assert padded(mask="a") == rows | {"a": [[1, 1, 0, 0], [1, 0, 0, 0]]}
    assert padded(mask={"chosen": "a", "rejected": "b"})["b"] == [[1, 0, 0, 0], [1, 1, 1, 1]]


def test_pictures_are_padded_to_a_multiple_on_their_sides_alone():
    images = [np.ones((3, 5, 3), np.uint8), np.ones((9, 5, 3), np.uint8)]
    data = bw.from_arrays({"image": images}, axes={"image": "hwc"}, kinds={"image": "image"})
    batch = bw.Loader(data, 2, transforms={"image": T.PadToLongest(multiple=4, mask="real")}).batch([0, 1])
    assert batch["image"].shape == (2, 12, 8, 3)
    assert_same(batch["real"], batch["image"][..., 0].astype(np.int64))


def test_a_cache_is_keyed_by_the_tokenizers_content(tmp_path):
    trained().save(str(tmp_path / "tokenizer.json"))
    for tokenizer, files in ((trained(), 1), (tmp_path / "tokenizer.json", 1), (tmp_path, 1), (trained(262), 2)):
        cached = DATA.cache(tmp_path / "cache", transforms={"text": T.Tokenize(tokenizer, end=0)})
        assert len(list((tmp_path / "cache").iterdir())) == files
    assert cached.sequences("text", 4, seed=None)[0]["text"].tolist() == trained(262).encode(TEXTS[0]).ids[:4]


def test_a_loader_tokenises_each_row_once(monkeypatch):
    calls = calls_of(monkeypatch, tokenizers.Tokenizer, "encode_batch_fast")
    data = bw.from_arrays({"text": TEXTS * 40})
    loader = bw.Loader(data, 8, transforms={"text": [T.Tokenize(trained()), T.PadToLongest()]}, num_workers=0)
    assert_same(list(loader), list(loader))
    assert sum(len(texts) for _, texts in calls) == 200


def test_half_an_emoji_is_a_bad_row():
    data = bw.from_arrays({"text": ["fine", "cut \ud83d", "fine too"]})
    loader = bw.Loader(data, 3, transforms={"text": T.Tokenize(trained())}, max_errors=1)
    with pytest.raises(bw.DataError, match=r"Row 1: .*not valid Unicode"):
        loader.batch(range(3))
    assert next(iter(loader))["valid"].tolist() == [True, False, True]


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match="from_pretrained"):
        T.Tokenize("gpt2")
    with pytest.raises(TypeError, match="fast tokenizer"):
        T.Tokenize(str.split)
    with pytest.raises(ValueError, match="at least 3"):
        T.Tokenize(trained(), max_length=2)
    with pytest.raises(ValueError, match="a text for each row"):
        bw.Loader(bw.from_arrays({"x": [1]}), 1, transforms={"x": T.Tokenize(trained())})


def test_a_recipe_tokenises_packs_and_mixes(tmp_path):
    trained().save(str(tmp_path / "tokenizer.json"))
    for name, heading in (("web", "text"), ("books", "content")):
        (tmp_path / f"{name}.jsonl").write_text("".join(f'{{"{heading}": "{text} {name}"}}\n' for text in TEXTS))
    (tmp_path / "recipe.yaml").write_text("""
cache: {directory: tokens, transforms: {text: [{Tokenize: {tokenizer: tokenizer.json, end: 0}}]}}
sequences: {fields: text, length: 8, overlap: 1, seed: null}
train:
  batch_size: 4
  seed: 0
  mix:
    sources: {web: {source: web.jsonl}, books: {source: books.jsonl, rename: {content: text}}}
    weights: {web: 1}
    then: {8: {web: 1, books: 3}}
    length: 20
  transforms: [{NextToken: {field: text, shift: true}}]
""")
    steps = {"text": T.Tokenize(trained(), end=0)}
    sources = {
        name: bw.from_arrays({"text": [f"{text} {name}" for text in TEXTS]}).map(steps) for name in ("web", "books")
    }
    packed = {name: data.sequences("text", 8, overlap=1, seed=None) for name, data in sources.items()}
    mixed = bw.mix(packed, [1, 0], 20, then={8: [1, 3]})
    expected = bw.Loader(mixed, 4, seed=0, transforms=T.NextToken("text", shift=True))
    assert_same(list(bw.Recipe.load(tmp_path / "recipe.yaml").loader("train")), list(expected))
    assert len(list((tmp_path / "tokens").iterdir())) == 2
