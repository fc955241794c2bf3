"""Settles the keys and types of a JSON file in one scan of it.

The first rows decide whether a key holds numbers, text, lists or objects. A later row may add keys, and may widen a
type with a null or a fraction. One that holds another sort of value changes nothing, and is an error when it is read.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from batchwell._native.arrays import Rows
from batchwell.errors import DataError
from batchwell.formats.columnar.schema import ANY_VALUE, MOST_DEPTH, Step
from batchwell.formats.columns.labels import is_missing
from batchwell.formats.tables.cell_types import sampled_places
from batchwell.formats.tables.json_parsing import parse_as_arrow, parse_record, repaired
from batchwell.formats.tables.records import place_of
from batchwell.formats.tables.splitting import Chunk, Form

DECIDING_ROWS, MOST_KEYS = 1000, 4096
_SAMPLED_CHARACTERS = 512
# A "mark" is text such as "NA", which is a blank among values of another type.
_BLANKS = frozenset({"null", "mark"})
_KINDS = {type(None): "null", bool: "bool", int: "int", float: "float", str: "text", list: "list", dict: "object"}


def _sorts(kinds: Iterable[str]) -> set[str]:
    """Return the sorts of value among some kinds. Those of one sort can share a column."""
    return {"number" if kind in ("int", "float") else kind for kind in kinds if kind not in _BLANKS}


def _only(values: list[Any], kind: type, rows: Rows | None) -> tuple[list[Any], Rows | None]:
    is_kind = [type(value) is kind for value in values]
    return list(itertools.compress(values, is_kind)), None if rows is None else rows[np.array(is_kind)]


def _kinds_of(values: list[Any]) -> set[str]:
    """Return the kinds among some values. A whole number that takes over 64 bits is also "huge"."""
    types = set(map(type, values))
    kinds = {_KINDS[kind] for kind in types - {str}}
    if str in types:
        texts = values if len(types) == 1 else _only(values, str, None)[0]
        kinds.add("mark" if all(map(is_missing, texts)) else "text")
        if len(types) > 1 and any(map(is_missing, texts)):
            kinds.add("mark")
    if int in types:
        numbers = values if len(types) == 1 else _only(values, int, None)[0]
        if min(numbers) < -(1 << 63) or max(numbers) >= 1 << 63:
            kinds.add("huge")
    return kinds


@dataclass
class TypeNode:
    """The kinds of value seen at one path in the rows, with a child for its lists' items and for each member."""

    kinds: set[str] = field(default_factory=set)
    items: TypeNode | None = None
    members: dict[str, TypeNode] = field(default_factory=dict)
    # Of lists within lists: whether those of one row differ in length, and how long the first was.
    is_uneven: bool = False
    first_length: int = 0
    # Whether it has too many keys or levels to be divided into fields.
    is_too_large: bool = False

    def add(self, values: list[Any], is_decided: bool, rows: Rows | None = None, depth: int = 0) -> None:
        """Note more values, which lie after the deciding rows if `is_decided`. In a list, `rows` has each one's row."""
        kinds, sorts = _kinds_of(values), _sorts(self.kinds)
        if is_decided and len(sorts) == 1:  # Values of another sort are errors of their rows.
            kinds = {kind for kind in kinds if _sorts([kind]) <= sorts}
        had_objects = "object" in self.kinds
        self.kinds |= kinds
        self.is_too_large |= depth >= MOST_DEPTH and bool(kinds & {"list", "object"})
        if "list" in kinds and not self.is_too_large:
            if kinds != {"list"} or is_decided:
                values, rows = _only(values, list, rows)
            self._add_lists(values, is_decided, rows, depth)
        elif "object" in kinds and not self.is_too_large:
            objects, rows = _only(values, dict, rows)
            self._add_objects(objects, had_objects, is_decided, rows, depth)

    def _add_objects(
        self, objects: list[dict[str, Any]], had_objects: bool, is_decided: bool, rows: Rows | None, depth: int
    ) -> None:
        keys = dict.fromkeys(itertools.chain(self.members, *objects))
        if len(keys) > MOST_KEYS:
            self.is_too_large, self.members = True, {}
            return
        # A list of objects is read whole if its members differ, so they never have to be refused.
        is_decided = is_decided and rows is None
        for key in keys:
            member = self.members.setdefault(key, TypeNode({"null"} if had_objects else set()))
            member.add(list(map(dict.get, objects, itertools.repeat(key))), is_decided, rows, depth + 1)

    def _add_lists(self, lists: list[list[Any]], is_decided: bool, rows: Rows | None, depth: int) -> None:
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        if rows is not None:
            self.is_uneven |= bool(((np.diff(lengths) != 0) & (np.diff(rows) == 0)).any())
            self.first_length = self.first_length or int(lengths[0])
        self.items = self.items or TypeNode()
        item_rows = (np.arange(len(lists)) if rows is None else rows).repeat(lengths)
        self.items.add(list(itertools.chain.from_iterable(lists)), is_decided, item_rows, depth + 1)

    def merge(self, other: TypeNode) -> None:
        """Add all that was seen at the same path in another file."""
        for key in {**self.members, **other.members}:
            lacks_key = any("object" in node.kinds and key not in node.members for node in (self, other))
            member = self.members.setdefault(key, TypeNode())
            member.merge(other.members.get(key, TypeNode()))
            if lacks_key:
                member.kinds.add("null")
        if other.items:
            self.items = self.items or TypeNode()
            self.items.merge(other.items)
        self.kinds |= other.kinds
        self.is_uneven |= other.is_uneven
        self.is_too_large |= other.is_too_large or len(self.members) > MOST_KEYS
        self.first_length = self.first_length or other.first_length

    @property
    def has_blanks(self) -> bool:
        """Whether some value is null or absent, or is a mark among other values."""
        return "null" in self.kinds or ("mark" in self.kinds and self.type() != pa.string())

    @property
    def is_mixed(self) -> bool:
        """Whether the values are read in another type than they are written in."""
        sorts = _sorts(self.kinds)
        return len(sorts) > 1 or self.is_too_large or ("mark" in self.kinds and not sorts <= {"text"})

    def type(self, is_in_list: bool = False) -> pa.DataType:
        """Return the type that holds all the values. Single values of several sorts are text."""
        sorts = _sorts(self.kinds)
        if self.is_too_large or (len(sorts) > 1 and (is_in_list or sorts & {"list", "object"})):
            return ANY_VALUE
        if sorts == {"object"}:
            return pa.struct({key: member.type(is_in_list) for key, member in self.members.items()})
        if self.items:
            item_type = self.items.type(is_in_list=True)
            return ANY_VALUE if item_type == ANY_VALUE else pa.list_(item_type)
        if sorts == {"number"}:
            return pa.float64() if "float" in self.kinds else pa.int64()
        if sorts == {"bool"}:
            return pa.bool_()
        return pa.string() if self.kinds - {"null"} else pa.null()

    def along(self, steps: Sequence[Step]) -> list[TypeNode]:
        """Return the node at which each of some steps from here ends."""
        nodes = [self]
        for step in steps:
            nodes.append(nodes[-1].members[step] if isinstance(step, str) else nodes[-1].items or TypeNode())
        return nodes[1:]

    def below(self) -> Iterator[TypeNode]:
        """Yield this node and all its descendants."""
        yield self
        for child in filter(None, [self.items, *self.members.values()]):
            yield from child.below()

    def covers(self, cells: pa.Array, may_be_null: bool = False, is_in_list: bool = False) -> bool:
        """Tell whether values that have this node's type surely show nothing new."""
        may_be_null = may_be_null or "null" in self.kinds
        if (cells.null_count and not may_be_null) or self.kinds - {"null"} == {"mark"}:
            return False
        if self.items:
            if is_in_list and not self.is_uneven:
                lengths = cells.value_lengths().drop_null().unique().to_pylist()
                if lengths not in ([], [self.first_length]):
                    return False
            return self.items.covers(cells.flatten(), is_in_list=True)
        return all(member.covers(cells.field(key), may_be_null, is_in_list) for key, member in self.members.items())

    def as_json(self) -> list[Any]:
        """Return what `from_json` takes."""
        members = {key: member.as_json() for key, member in self.members.items()}
        items = self.items and self.items.as_json()
        return [sorted(self.kinds), items, members, self.is_uneven, self.first_length, self.is_too_large]

    @staticmethod
    def from_json(stored: list[Any]) -> TypeNode:
        kinds, items, members, *facts = stored
        members = {key: TypeNode.from_json(member) for key, member in members.items()}
        return TypeNode(set(kinds), items and TypeNode.from_json(items), members, *facts)


@dataclass
class Summary:
    """What a scan of a file has shown."""

    row: TypeNode = field(default_factory=TypeNode)
    # For each key: a few of its first cells, if they are text or whole numbers, and the usual size of a value as text.
    samples: dict[str, list[str]] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    # Whether every record is an object that needs no repair.
    is_valid: bool = True

    def _add_samples(self, objects: list[dict[str, Any]]) -> None:
        for key in (key for key in self.row.members if not self.samples.get(key)):
            filled = [value for row in objects if (value := row.get(key)) not in (None, "")]
            cells = [filled[place] for place in sampled_places(len(filled)).tolist()]
            self.samples[key] = [str(cell)[:_SAMPLED_CHARACTERS] for cell in cells if type(cell) in (str, int)]
            if cells and key not in self.sizes:
                self.sizes[key] = len(repr(cells)) * len(filled) // (len(cells) * len(objects))

    def add(self, records: list[bytes], is_decided: bool) -> dict[int, ValueError]:
        """Note more records. Return the fault of each that holds no object, by its place."""
        if not records or (is_decided and self._covers(records)):
            return {}
        objects, faults = [], {}
        for place, record in enumerate(records):
            try:
                objects.append(parse_record(mended := repaired(record)))
                self.is_valid &= mended == record
            except ValueError as fault:
                faults[place], self.is_valid = fault, False
        self.row.add(objects, is_decided)
        self._add_samples(objects)
        return faults

    def _covers(self, records: list[bytes]) -> bool:
        """Tell by way of pyarrow, which is several times as fast, that some records show nothing new."""
        if not self.row.members or any(node.is_mixed for node in self.row.below()):
            return False
        # pyarrow would let an object run over several lines.
        if not all(record[:1] == b"{" and record[-4:].rstrip()[-1:] == b"}" for record in records):
            return False
        if (columns := parse_as_arrow(records, pa.schema(self.row.type()), "error")) is None:
            return False
        try:
            pa.table(columns).validate(full=True)
        except pa.ArrowException:
            return False
        return all(member.covers(columns[key]) for key, member in self.row.members.items())

    def merge(self, other: Summary) -> None:
        """Note all that was seen in another file."""
        self.row.merge(other.row)
        self.sizes = other.sizes | self.sizes
        for key, cells in other.samples.items():
            self.samples.setdefault(key, []).extend(cells)
        self.is_valid &= other.is_valid

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Summary:
        return Summary(TypeNode.from_json(stored["row"]), stored["samples"], stored["sizes"], stored["is_valid"])


def too_many_keys(where: str) -> DataError:
    return DataError(
        f"{where}: the rows have more keys than the limit of {MOST_KEYS:,}. Put them in one nested object."
    )


def summarise(path: str, form: Form, chunks: Iterator[Chunk]) -> dict[str, Any]:
    """Return a file's Summary as JSON holds it. Refuse a file that does not start mostly with objects."""
    summary, first_fault = Summary(), ""
    first_count = fault_count = 0
    for records, _, numbers in chunks:
        first = records[: DECIDING_ROWS - first_count]
        for place, fault in summary.add(first, is_decided=False).items():
            fault_count += 1
            first_fault = first_fault or f"{path}, {place_of(form, int(numbers[place]))}: {fault}"
        first_count += len(first)
        if 2 * fault_count >= DECIDING_ROWS:
            break
        summary.add(records[len(first) :], is_decided=True)
        if summary.row.is_too_large:
            raise too_many_keys(path)
    if fault_count and 2 * fault_count >= first_count:
        raise DataError(first_fault)
    return vars(summary) | {"row": summary.row.as_json()}
