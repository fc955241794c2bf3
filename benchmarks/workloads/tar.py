"""The JPEGs and the work of imagenet, from WebDataset's tars or from a zip."""

import io
import shutil
import tarfile

from benchmarks import peers
from benchmarks.ours import FILES, files_and_cache, from_files
from benchmarks.rows import Row, Target, generated
from benchmarks.timing import BATCH
from benchmarks.workloads import imagenet


@generated("tar")
def data(out, rng):
    """Write shards with a PAX header before each member, as WebDataset's writer does."""
    for number, jpegs in enumerate(imagenet.shards(out.parent)):
        with tarfile.open(out / f"train-{number:06}.tar", "w") as archive:
            for path, label in jpegs:
                for extension, content in (("cls", b"%d" % label), ("jpg", path.read_bytes())):
                    member = tarfile.TarInfo(f"{int(path.stem):08}.{extension}")
                    member.size, member.mtime = len(content), 0.5
                    archive.addfile(member, io.BytesIO(content))


@generated("zip_images")
def zip_data(out, rng):
    shutil.make_archive(out / "images", "zip", imagenet.data.build(out.parent))


def paths(root):
    return sorted(map(str, root.glob("*.tar")))


def task(source):
    return imagenet.task(source, output=("jpg", "cls"))


def webdataset_epoch(urls):
    """The shards in a random order, and then a buffer of 1,000."""
    import webdataset

    samples = webdataset.WebDataset(urls, shardshuffle=1000).shuffle(1000).decode("pil").to_tuple("jpg", "cls")
    return peers.data_loader(samples.map_tuple(imagenet.pil_pipeline(), int).batched(BATCH), None)


def webdataset_peer(root):
    return webdataset_epoch(paths(root))


def dali_peer(root):
    """Its shuffle is a buffer of 1,024."""
    options = {"paths": paths(root), "ext": ["jpg", "cls"], "random_shuffle": True}
    return peers.dali(lambda fn: fn.readers.webdataset(**options), imagenet.dali_steps, imagenet.LENGTH // BATCH)


def mlx_peer(root):
    """A true shuffle, through an index of each tar. It leaves the labels unread."""
    import mlx.data as dx

    members = [(path, bytes(member["file"])) for path in paths(root) for member in dx.files_from_tar(path)]
    rows = [{"tar": path.encode(), "file": name} for path, name in members if name.endswith(b".jpg")]
    buffer = dx.buffer_from_vector(rows).read_from_tar("tar", "file", "image", from_key=True)
    return peers.mlx_buffer(buffer, imagenet.mlx_steps, from_memory=True)


CONTENDERS = {
    **files_and_cache(task),
    "a deflated zip": from_files(lambda root: imagenet.task(root / "images.zip")).on(zip_data),
    "webdataset": peers.peer(webdataset_peer, "webdataset"),
    "DALI": peers.peer(dali_peer, "nvidia.dali"),
    "mlx-data": peers.peer(mlx_peer, "mlx.data"),
}
ROWS = {"tar": Row(data, CONTENDERS, (Target(FILES, 1.4), Target("a deflated zip", None, FILES)))}
