"""Reads TFRecord and ArrayRecord files that no metadata describes. Their first records say what the fields are."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from batchwell.dataset.table import Table
from batchwell.errors import DataError
from batchwell.formats.api import MediaOptions, Request, option
from batchwell.formats.columns.records import RESTORE, Shards
from batchwell.formats.layout.shard_formats import ShardFormat
from batchwell.formats.layout.signatures import head_of
from batchwell.formats.tfds.array_record import ArrayRecordShards
from batchwell.formats.tfds.shards import CompressedTFRecordShards, TFRecordShards, is_compressed, starts_with_record
from batchwell.io.fetching import concurrently
from batchwell.io.paths import file_at
from batchwell.io.store import File

_TFRECORD_NAME = re.compile(r".*\.tfrec(ords?)?(-[0-9]+-of-[0-9]+)?(\.gz)?")
_ARRAY_RECORD_NAME = re.compile(r".*\.array_?record(-[0-9]+-of-[0-9]+)?")
# Every file in Riegeli's container starts with the same block header.
_ARRAY_RECORD_SIGNATURE = bytes.fromhex("83af70d10d884a3f")
_GZIP_SIGNATURE = b"\x1f\x8b"


@dataclass(frozen=True)
class RecordOptions(MediaOptions):
    """The options of TFRecord and ArrayRecord files."""

    varying: str | Sequence[str] | None = option(
        "TFRecord and ArrayRecord: features that may have any number of values, or be missing.", metavar="NAMES"
    )
    binary: str | Sequence[str] | None = option(
        "TFRecord and ArrayRecord: features whose strings are read as bytes.", metavar="NAMES"
    )
    parse: bool | None = option("TFRecord and ArrayRecord: give the features of tf.Examples, or each record's bytes.")


def _names(option: str | Sequence[str] | None) -> Sequence[str]:
    return [option] if isinstance(option, str) else option or ()


class _RecordFiles(ShardFormat):
    """A format whose files hold records, and nothing that describes them."""

    Options = RecordOptions

    @abstractmethod
    def open_shards(self, files: Sequence[File]) -> Shards:
        """Count the records of one split's files."""

    def open_splits(self, splits: Mapping[str, list[str]], request: Request[RecordOptions]) -> Callable[[str], Table]:
        from batchwell.formats.tfds.inference import inferred_tables

        shards, errors = {}, {}
        for split, paths in splits.items():
            try:
                shards[split] = self.open_shards(list(map(file_at, paths)))
            except DataError as error:
                errors[split] = error
        options = request.options
        parses = options.parse is None or options.parse
        tables = inferred_tables(shards, request, _names(options.varying), _names(options.binary), parses)

        def table_of(split: str) -> Table:
            if split in errors:
                raise errors[split]
            return tables[split]

        return table_of


class TFRecord(_RecordFiles):
    """TFRecord files: plain, or compressed with gzip or zlib."""

    name = "tfrecord"

    def is_shard(self, path: str) -> bool:
        return bool(_TFRECORD_NAME.fullmatch(path)) or starts_with_record(head := head_of(path)) or is_compressed(head)

    def open_shards(self, files: Sequence[File]) -> Shards:
        def is_plain(file: File) -> bool:
            head = head_of(file.path) or file.read(0, min(file.size, 1))
            if not head or starts_with_record(head):
                return True
            if head.startswith(_GZIP_SIGNATURE) or is_compressed(head):
                return False
            raise DataError(
                f"{file.path}, record 0: the CRC of its length does not match, so this is no TFRecord file, or its "
                f"start is damaged. Open a glob that leaves the file out. {RESTORE}"
            )

        are_plain = list(concurrently(is_plain, files, files[0].store.files_at_once))
        return TFRecordShards.counted(files) if all(are_plain) else CompressedTFRecordShards(files)


class ArrayRecord(_RecordFiles):
    """ArrayRecord files."""

    name = "array_record"

    def is_shard(self, path: str) -> bool:
        return bool(_ARRAY_RECORD_NAME.fullmatch(path)) or head_of(path).startswith(_ARRAY_RECORD_SIGNATURE)

    def open_shards(self, files: Sequence[File]) -> Shards:
        return ArrayRecordShards.counted(files)
