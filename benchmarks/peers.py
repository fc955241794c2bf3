"""The other loaders. Each function returns an epoch: a function that yields the size of each batch."""

import csv
import io
import json
import os

import numpy as np

from benchmarks.timing import BATCH, MEAN, STD, WORKERS


def image_files(root, workload):
    if workload == "planet":
        rows = csv.DictReader((root / "train.csv").read_text().splitlines())
        return [str(root / "train-jpg" / (row["image_name"] + ".jpg")) for row in rows]
    return sorted(map(str, root.glob("*/*.JPEG")))


def tfds_item(record):
    """The PNG inside a generated record; skips TFDS's own parsing, which favours the peers."""
    from PIL import Image

    return np.array(Image.open(io.BytesIO(record[record.index(b"\x89PNG") :])))


def tfds_augment():
    import torch
    from torchvision.transforms import v2

    return v2.Compose(
        [
            v2.ToImage(),
            v2.RandomCrop(64, padding=4, padding_mode="reflect"),
            v2.RandomHorizontalFlip(),
            v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR),
            v2.ToDtype(torch.float, scale=True),
            v2.Normalize(MEAN, STD),
            v2.ToPureTensor(),
        ]
    )


def pil_pipeline(workload):
    from torchvision.transforms import v2

    steps = [v2.Resize(32)] if workload == "planet" else [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    return v2.Compose([*steps, v2.PILToTensor()])


def torch_peer(root, workload):
    """A per-sample Dataset under DataLoader, with persistent workers."""
    import h5py
    import torch
    from PIL import Image
    from torchvision.transforms import v2

    torch.set_num_threads(1)
    held = {}

    def lazily(key, make):
        if key not in held:
            held[key] = make()
        return held[key]

    def h5(name):
        return lazily(name, lambda: lazily("file", lambda: h5py.File(root / "data.h5"))[name])

    if workload == "fuel":
        t = v2.Compose(
            [
                v2.RandomCrop(32, padding=4),
                v2.RandomHorizontalFlip(),
                v2.ToDtype(torch.float, scale=True),
                v2.Normalize(MEAN, STD),
            ]
        )
        size, item = len(h5("features")), lambda i: (t(torch.from_numpy(h5("features")[i])), h5("targets")[i])
    elif workload == "records":

        def item(i):
            group = h5("/")[str(i)]
            return group["data"][()], group["target"][()]

        size = len(h5("/"))
    elif workload.startswith("gzip"):
        size, item = len(h5("data/x")), lambda i: (h5("data/x")[i], h5("data/y")[i])
    elif workload == "tfds":
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        paths, t = sorted(map(str, root.rglob("*-train.array_record*"))), tfds_augment()
        # A reader opened before the fork crashes the workers, so the length comes from the metadata.
        info = json.loads(next(root.rglob("dataset_info.json")).read_text())
        size = sum(map(int, info["splits"][0]["shardLengths"]))

        def item(i):
            return t(tfds_item(lazily("s", lambda: ArrayRecordDataSource(paths))[i])), 0
    else:
        paths = image_files(root, workload)
        t = pil_pipeline(workload)
        size, item = len(paths), lambda i: (t(Image.open(paths[i]).convert("RGB")), 0)
    held.clear()
    data = type("Data", (), {"__len__": lambda _: size, "__getitem__": lambda _, i: item(i)})()
    batch = 8 if workload == "gzip_auto" else BATCH  # a batch of 256 takes minutes there
    loader = torch.utils.data.DataLoader(data, batch, shuffle=True, num_workers=WORKERS, persistent_workers=True)
    return lambda: (len(b[0]) for b in loader)


def h5py_peer(root, workload):
    """The usual advice for h5py: one sorted fancy read per batch."""
    import h5py

    file, rng = h5py.File(root / "data.h5"), np.random.default_rng(0)
    names = ("features", "targets") if workload == "fuel" else ("data/x", "data/y")
    x, y = file[names[0]], file[names[1]][:]

    def epoch():
        for rows in np.array_split(rng.permutation(len(y)), len(y) // BATCH):
            rows.sort()
            yield len((x[rows], y[rows])[0])

    return epoch


def scan_peer(root, workload):
    """Not shuffled: h5py reading the whole array in file order."""
    import h5py

    x = h5py.File(root / "data.h5", rdcc_nbytes=0)["data/x"]
    return lambda: [len(x[:])]


def ffcv_peer(root, workload):
    """FFCV on its own converted copy (conversion not timed)."""
    import h5py
    from ffcv import transforms as T
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields import decoders as D
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter
    from PIL import Image

    beton = root.parent / f"{workload}.beton"
    if not beton.exists():
        field = RGBImageField(write_mode="raw")
        if workload == "fuel":
            images = np.ascontiguousarray(h5py.File(root / "data.h5")["features"][:].transpose(0, 2, 3, 1))
        elif workload == "records":
            images = [g["data"][()] for g in h5py.File(root / "data.h5").values()]
        else:
            images = [np.array(Image.open(p)) for p in image_files(root, workload)]
            field = RGBImageField(write_mode="jpg", jpeg_quality=85 if workload == "planet" else 95)
        DatasetWriter(str(beton), {"image": field, "label": IntField()}, num_workers=2).from_indexed_dataset(
            [(image, 0) for image in images]
        )
    steps = {
        "fuel": lambda: [
            D.SimpleRGBImageDecoder(),
            T.RandomTranslate(4),
            T.RandomHorizontalFlip(),
            T.NormalizeImage(MEAN * 255, STD * 255, np.float32),
        ],
        "records": lambda: [D.SimpleRGBImageDecoder()],
        "planet": lambda: [D.CenterCropRGBImageDecoder((32, 32), 1.0)],
        "imagenet": lambda: [D.RandomResizedCropRGBImageDecoder((224, 224)), T.RandomHorizontalFlip()],
    }[workload]()
    loader = Loader(
        str(beton),
        BATCH,
        num_workers=WORKERS,
        order=OrderOption.RANDOM,
        os_cache=True,
        drop_last=False,
        pipelines={"image": steps, "label": [D.IntDecoder()]},
    )
    for _ in loader:
        pass
    return lambda: (len(b[0]) for b in loader)


def dali_peer(root, workload):
    """DALI on the CPU, on the original files."""
    from nvidia.dali import fn, pipeline_def

    paths = image_files(root, workload)

    @pipeline_def(batch_size=BATCH, num_threads=WORKERS, device_id=None)
    def pipeline():
        data, label = fn.readers.file(files=paths, labels=[0] * len(paths), shuffle_after_epoch=True)
        if workload == "planet":
            return fn.resize(fn.decoders.image(data, device="cpu"), size=[32, 32]), label
        image = fn.decoders.image_random_crop(data, device="cpu", random_area=[0.08, 1.0])
        return fn.flip(fn.resize(image, size=[224, 224]), horizontal=fn.random.coin_flip()), label

    pipe = pipeline()
    pipe.build()
    return lambda: (len(pipe.run()[0].as_array()) for _ in range(len(paths) // BATCH))


def mlx_peer(root, workload):
    import mlx.data as dx

    buffer = dx.buffer_from_vector([{"image": p.encode(), "label": 0} for p in image_files(root, workload)])

    def epoch():
        stream = buffer.shuffle().to_stream().load_image("image")
        if workload == "imagenet":
            stream = stream.image_random_area_crop("image", (0.08, 1.0), (0.75, 4 / 3)).image_resize("image", 224, 224)
            stream = stream.image_random_h_flip("image", 0.5)
        else:
            stream = stream.image_resize("image", 32, 32)
        return (len(b["image"]) for b in stream.batch(BATCH).prefetch(4, WORKERS))

    return epoch


def grain_peer(root, workload):
    import grain
    import torch
    from absl import flags

    flags.FLAGS(["peers"])
    torch.set_num_threads(1)
    source, t = (
        grain.sources.ArrayRecordDataSource(sorted(map(str, root.rglob("*-train.array_record*")))),
        tfds_augment(),
    )
    data = grain.MapDataset.source(source).shuffle(0).repeat().map(lambda r: t(tfds_item(r)).numpy())
    data = data.to_iter_dataset(grain.ReadOptions(0, 0)).batch(BATCH)
    batches = iter(data.mp_prefetch(grain.MultiprocessingOptions(WORKERS)))
    return lambda: map(len, batches)


def pread_peer(root, workload):
    """A plain loop of one pread for each record's pixels, from offsets that are already known."""
    import h5py

    with h5py.File(root / "data.h5") as file:
        spans = [(group["data"].nbytes, group["data"].id.get_offset()) for group in file.values()]
    descriptor, rng = os.open(root / "data.h5", os.O_RDONLY), np.random.default_rng(0)

    def epoch():
        for rows in np.array_split(rng.permutation(len(spans)), len(spans) // BATCH):
            yield len([os.pread(descriptor, *spans[row]) for row in rows])

    return epoch


def reopening_peer(root, workload):
    """Opens the file again for every sample."""
    import h5py

    with h5py.File(root / "data.h5") as file:
        rows = file["indices/test"][:]

    def sample(row):
        with h5py.File(root / "data.h5") as file:
            return file["data/x"][row], file["data/y"][row]

    def epoch():
        for batch in np.array_split(rows, len(rows) // BATCH):
            yield len(np.array([sample(row)[0] for row in batch]))

    return epoch
