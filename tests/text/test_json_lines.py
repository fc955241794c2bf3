"""Lists of tokens and chats keep their form when they come from JSON Lines."""

import json

import batchwell as bw
from batchwell import transforms as T


def test_a_file_of_nothing_but_token_lists(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"ids": [1, -20, 3]}\n{"ids": []}\n')
    assert [ids.tolist() for ids in bw.open(tmp_path / "a.jsonl").column("ids")] == [[1, -20, 3], []]


def test_map_passes_chats_and_nulls_through(tmp_path):
    chats = [[{"role": "user", "content": None}], None, [{"role": "user", "content": "a"}, {"role": "tool"}]]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    data = bw.open(tmp_path / "a.jsonl", fields=["messages"])
    mapped = data.map(T.PerSample(lambda row: {**row, "turns": len(row["messages"] or ())}))
    assert mapped[:]["messages"] == chats
    assert mapped.column("turns").tolist() == [1, 0, 2]
