"""Turns token ids and chats into lines of text for a preview."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Values
from batchwell.dataset.field import Field
from batchwell.dataset.sequences import POSITION, SEGMENT
from batchwell.tools.roles import holds_tokens, is_packed

# More tokens than this would not fit in a caption.
MOST_TOKENS = 256
# The keys of a message's speaker and of its content, in OpenAI's layout and in ShareGPT's.
_MESSAGE_KEYS = (("role", "content"), ("from", "value"))
_POSITION_FIELDS = (POSITION, "position_ids")


def _token_text(ids: Array, tokenizer: Any) -> str:
    """Decode ids. Those outside the vocabulary, such as -100, stay numbers, and a run of one is written once."""

    def is_word(token: int) -> bool:
        return tokenizer is not None and 0 <= token < 2**32 and tokenizer.id_to_token(token) is not None

    pieces = []
    for are_words, run in itertools.groupby(ids.tolist(), is_word):
        if are_words:
            pieces.append(tokenizer.decode(list(run), skip_special_tokens=False))
            continue
        for token, repeats in itertools.groupby(run):
            count = len(list(repeats))
            pieces.append(f"{token} (x{count})" if count > 1 else str(token))
    return " ".join(pieces)


def _row_text(ids: Array, positions: Array | None, tokenizer: Any) -> str:
    """Decode a row of ids, with a bar where a document starts."""
    starts = [] if positions is None else (np.flatnonzero(positions[1:MOST_TOKENS] == 0) + 1).tolist()
    documents = (_token_text(document, tokenizer) for document in np.split(ids[:MOST_TOKENS], starts))
    return f"({len(ids):,} tokens) {' | '.join(documents)}"


def with_tokens_as_text(
    batch: Mapping[Hashable, Values], fields: Mapping[Hashable, Field], tokenized: Collection[Hashable], tokenizer: Any
) -> dict[Hashable, Values]:
    """Replace rows of token ids, and the fields that go with them, by text.

    Args:
        batch: The samples of each field.
        fields: Their descriptions.
        tokenized: The fields that are known to hold tokens, whatever their names.
        tokenizer: A `tokenizers.Tokenizer`, or None to write the ids.
    """
    ids = {
        name: values
        for name, values in batch.items()
        if fields[name].dtype.kind in "iu" and all(getattr(sample, "ndim", 0) == 1 for sample in values)
    }
    names = [name for name in ids if name in tokenized or holds_tokens(name, fields[name])]
    if is_packed(fields):
        names = [name for name in ids if name not in (POSITION, SEGMENT, "attention_mask")]
    if not names:
        return dict(batch)
    no_positions: Values = [None] * len(ids[names[0]])
    positions = next((ids[name] for name in _POSITION_FIELDS if name in ids), no_positions)
    shown = {name: values for name, values in batch.items() if name not in ids.keys() & {*_POSITION_FIELDS, SEGMENT}}
    for name in ids.keys() & {*names, "labels"}:
        shown[name] = [_row_text(*row, tokenizer) for row in zip(ids[name], positions, strict=True)]
    if "attention_mask" in ids:
        shown["attention_mask"] = [f"{np.count_nonzero(mask):,} of {len(mask):,}" for mask in ids["attention_mask"]]
    return shown


def _content_text(content: object) -> str:
    """Spell a message's content, which may be a list of parts such as `{"type": "image"}`."""
    if isinstance(content, list):
        return " ".join(map(_content_text, content))
    if isinstance(content, dict) and "type" in content:
        return str(content.get("text") or f"<{content['type']}>")
    return str(content)


def with_whole_chats(batch: Mapping[Hashable, Values]) -> dict[Hashable, Values]:
    """Join fields such as `messages/role` and `messages/content` into lists of messages again."""
    joined = dict(batch)
    for name, (speaker, content) in itertools.product(batch, _MESSAGE_KEYS):
        chat, _, key = str(name).rpartition("/")
        if key != speaker or f"{chat}/{content}" not in batch:
            continue
        if all(isinstance(speakers, list) for speakers in batch[name]):
            rows = map(itertools.zip_longest, batch[name], joined.pop(f"{chat}/{content}"))
            joined[name] = [[{speaker: who, content: what} for who, what in row] for row in rows]
    return joined


def chat_lines(sample: object) -> list[str] | None:
    """Return a line for each message of a chat, or None if the sample is not one."""
    if not isinstance(sample, list) or not sample:
        return None
    for speaker, content in _MESSAGE_KEYS:
        if all(isinstance(message, dict) and speaker in message for message in sample):
            return [f"{message[speaker]}: {_content_text(message.get(content) or '')}" for message in sample]
    return None
