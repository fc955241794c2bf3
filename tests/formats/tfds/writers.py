"""Writes TFDS folders in plain Python. Its checksums are the twins of the kernels'."""

import json
import struct

import imagecodecs
import numpy as np
import pytest

from batchwell.ext import ReadContext

FORMS = ["array_record", "tfrecord"]
BLOCK = 1 << 16
_MASK = (1 << 64) - 1
_PACKAGE = "tensorflow_datasets.core.features."


def varint(number):
    number, out = int(number) & _MASK, bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def feature(values):
    if isinstance(values, bytes | str):
        values = [values]
    if isinstance(values, list) and all(isinstance(value, bytes | str) for value in values):
        return field(1, b"".join(field(1, v.encode() if isinstance(v, str) else v) for v in values))
    values = np.ravel(values)
    if values.dtype.kind == "f":
        return field(2, field(1, values.astype("<f4").tobytes()))
    return field(3, field(1, b"".join(map(varint, values))))


def raw_example(features):
    return field(1, b"".join(field(1, field(1, key.encode()) + field(2, value)) for key, value in features.items()))


def example(features):
    return raw_example({key: feature(values) for key, values in features.items()})


def _crc_of_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _CRC_TABLE[(crc ^ byte) & 255]
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def tfrecord(records):
    lengths = [struct.pack("<Q", len(record)) for record in records]
    return b"".join(n + masked_crc(n) + record + masked_crc(record) for n, record in zip(lengths, records, strict=True))


def highway_hash(data):
    key = np.frombuffer(b"Riegeli/records\n" * 2, "<u8")
    mul0 = np.array([0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3], "<u8")
    mul1 = np.array([0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377], "<u8")
    v0, v1 = mul0 ^ key, mul1 ^ (key >> 32 | key << 32)
    zipper = np.add.outer([0, 16], [3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7]).ravel()

    def absorb(packet):
        v1[:] += mul0 + np.frombuffer(packet, "<u8")
        mul0[:] ^= (v1 & 0xFFFFFFFF) * (v0 >> 32)
        v0[:] += mul1
        mul1[:] ^= (v0 & 0xFFFFFFFF) * (v1 >> 32)
        v0[:] += v1.view(np.uint8)[zipper].view("<u8")
        v1[:] += v0.view(np.uint8)[zipper].view("<u8")

    whole, rest = divmod(len(data), 32)
    for index in range(whole):
        absorb(data[32 * index : 32 * index + 32])
    if rest:
        tail, odd, halves = data[-rest:], rest % 4, v1.view("<u4")
        v0 += rest << 32 | rest
        halves[:] = halves << rest | halves >> (32 - rest)
        packet = bytearray(tail[: rest - odd].ljust(32, b"\0"))
        if rest >= 16:
            packet[28:] = tail[-4:]
        elif odd:
            packet[16:19] = tail[-odd], tail[-odd + odd // 2], tail[-1]
        absorb(packet)
    for _ in range(4):
        absorb(v0.view("<u4")[[5, 4, 7, 6, 1, 0, 3, 2]].tobytes())
    return (v0 + v1 + mul0 + mul1)[:1].tobytes()


def chunk_data(records, codec=b"z"):
    buffers = [b"".join(varint(len(record)) for record in records), b"".join(records)]
    if codec != b"\0":
        encode = {b"z": imagecodecs.zstd_encode, b"b": imagecodecs.brotli_encode, b"s": imagecodecs.snappy_encode}[
            codec
        ]
        buffers = [varint(len(buffer)) + encode(buffer) for buffer in buffers]
    return codec + varint(len(buffers[0])) + b"".join(buffers)


def sealed(data, count, decoded_size, kind=b"r"):
    """A chunk of any data, with hashes that match."""
    header = struct.pack("<Q", len(data)) + highway_hash(data) + kind + count.to_bytes(7, "little")
    header += struct.pack("<Q", decoded_size)
    return highway_hash(header) + header + data


def chunk(records, codec=b"z"):
    return sealed(chunk_data(records, codec), len(records), sum(map(len, records)))


def array_record_of_chunks(chunks, counts, make_footer=chunk):
    """A file with blank block headers, which only sequential readers use."""
    out, entries = bytearray(), [b""]

    def append(data):
        offset = len(out)
        while data:
            out.extend(b"" if len(out) % BLOCK else bytes(24))
            room = BLOCK - len(out) % BLOCK
            out.extend(data[:room])
            data = data[room:]
        return offset

    append(sealed(b"", 0, 0, b"s"))
    entries += [b"\x08" + varint(append(one)) + b"\x18" + varint(n) for one, n in zip(chunks, counts, strict=True)]
    postscript = b"\x08" + varint(append(make_footer(entries))) + b"\x10" + varint(0x71930E704FDAE05E)
    out.extend(bytes(-len(out) % BLOCK))
    append(chunk([postscript] * 3, b"\0"))
    return bytes(out) + bytes(-len(out) % BLOCK)


def array_record(records, group=1, codec=b"z"):
    groups = [records[start : start + group] for start in range(0, len(records), group)]
    return array_record_of_chunks([chunk(one, codec) for one in groups], list(map(len, groups)))


def write_with_library(path, records, options):
    writer = pytest.importorskip("array_record.python.array_record_module").ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()


def node(name, key, **content):
    return {"pythonClassName": _PACKAGE + name, key: content}


def _dimensions(shape):
    return {"dimensions": [str(-1 if size is None else size) for size in shape]}


def tensor(dtype, shape=(), encoding="none", **more):
    return node("tensor_feature.Tensor", "tensor", dtype=dtype, shape=_dimensions(shape), encoding=encoding, **more)


def image(shape, dtype="uint8", name="image_feature.Image"):
    return node(name, "image", dtype=dtype, shape=_dimensions(shape))


def text():
    return node("text_feature.Text", "text")


def sequence(inner, length=-1):
    return node("sequence_feature.Sequence", "sequence", feature=inner, length=str(length))


def features_dict(features):
    return node("features_dict.FeaturesDict", "featuresDict", features=features)


def describe(folder, form, features, lengths):
    """Write the metadata of a dataset with one split, and return the paths that its shards must have."""
    folder.mkdir(parents=True, exist_ok=True)
    info = {"name": "set", "fileFormat": form, "splits": [{"name": "train", "shardLengths": list(map(str, lengths))}]}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "features.json").write_text(json.dumps(features_dict(features)))
    return [folder / f"set-train.{form}-{shard:05}-of-{len(lengths):05}" for shard in range(len(lengths))]


def write(folder, form, features, *shards):
    """Each shard is a list of records, or of dicts to make them from."""
    for path, records in zip(describe(folder, form, features, list(map(len, shards))), shards, strict=True):
        records = [example(record) if isinstance(record, dict) else record for record in records]
        path.write_bytes(tfrecord(records) if form == "tfrecord" else array_record(records))
    return folder


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def records_of(shards, rows):
    data, starts, stops = shards.read(np.array(rows, np.int64), ReadContext())
    return [data[start:stop].tobytes() for start, stop in zip(starts, stops, strict=True)]
