"""On a CUDA machine: checks batches on the device against the CPU's, and measures memory, overlap and scaling.

It writes its own data, about 400 MB, to a temporary folder, and takes a few minutes.
"""

import importlib.util
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image

import batchwell as bw
from batchwell import transforms as T

BATCH = 256
SCALED = [T.ToFloat(), T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), T.ChannelsFirst()]


def write_data(folder):
    """Return small images in a .npy file, and JPEGs of 500 by 375 in class folders, each with its transforms."""
    rng = np.random.default_rng(0)
    np.save(folder / "small.npy", rng.integers(256, size=(50_000, 32, 32, 3), dtype=np.uint8))
    for number in range(512):
        smooth = Image.fromarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8)).resize((500, 375), Image.BICUBIC)
        (folder / "photos" / f"class{number % 8}").mkdir(parents=True, exist_ok=True)
        smooth.save(folder / "photos" / f"class{number % 8}" / f"{number}.jpg", quality=95)
    small = bw.open(folder / "small.npy", fields={"image": "data"})
    photos = bw.open(folder / "photos", fields=["image"]).subset(np.arange(40 * BATCH) % 512)
    return {
        "small": (small, [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), *SCALED]),
        "photos": (photos, [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), *SCALED]),
    }


def loader(work, **options):
    data, steps = work
    options = {"shuffle": True, "drop_last": True, "output": ("image", "index"), **options}
    return bw.Loader(data.with_index(), BATCH, transforms={"image": steps}, **options)


def endless(batches):
    return (batch for _ in itertools.count() for batch in batches)


def check_torch(work):
    """Compare while the GPU lags behind, which is when a missing wait or a reused buffer would show."""
    expected, load = list(itertools.islice(loader(work), 16)), torch.ones(4096, 4096, device="cuda")
    ways = [{"pin_memory": True}, {"device": "cuda"}, {"device": "cuda:0", "num_workers": 0}]
    for options in [*ways, {"device": 0, "processes": True, "num_workers": 2}]:
        found = []
        with loader(work, to="torch", **options) as batches, torch.cuda.stream(torch.cuda.Stream()):
            for batch in itertools.islice(batches, len(expected)):
                assert all(one.is_cuda if "device" in options else one.is_pinned() for one in batch), options
                for _ in range(5):
                    load @ load
                found.append([one.to("cuda", non_blocking=True).clone() for one in batch])
        torch.cuda.synchronize()
        for ours, theirs in zip(itertools.chain(*found), itertools.chain(*expected), strict=True):
            np.testing.assert_array_equal(ours.cpu().numpy(), theirs, strict=True)
        print(f"  torch, {options}: {len(found)} batches equal the CPU's")


def check_jax(work):

    pairs = list(zip(itertools.islice(loader(work, to="jax", device="gpu"), 16), loader(work), strict=False))
    for ours, theirs in pairs:
        assert all(one.device.platform == "gpu" for one in ours)
        for one, other in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(np.asarray(one), other)
    print(f"  JAX, device='gpu': {len(pairs)} batches equal the CPU's")


def report_memory(work):
    torch.cuda.synchronize()
    start, threads, held, started = torch.cuda.memory_allocated(), len(os.listdir("/proc/self/task")), [], []
    torch.cuda.reset_peak_memory_stats()
    with loader(work, to="torch", device="cuda") as batches:
        for image, _ in itertools.islice(batches, 12):
            time.sleep(0.3)
            held.append((torch.cuda.memory_allocated() - start) / image.nbytes)
            started.append(len(os.listdir("/proc/self/task")) - threads)
        peak = (torch.cuda.max_memory_allocated() - start) / image.nbytes
        print(f"  {max(held):.1f} batches on the GPU during a step, and {peak:.1f} while the next is taken")
        print(f"  {max(started)} threads started for {batches.stats()['workers']} workers")


def rate(batches, step=lambda image: None, seconds=3.0):
    """Return the samples a second, after a warm-up that is longer than any queue."""
    for image, _ in itertools.islice(batches, 40):
        step(image)
    torch.cuda.synchronize()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        step(next(batches)[0])
        count += BATCH
    torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def report_overlap(work):
    model = torchvision.models.resnet50().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step(image):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(image.cuda(non_blocking=True)).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()

    resident = next(iter(loader(work, to="torch", device="cuda")))
    ways = {"device='cuda'": {"device": "cuda"}, "pin_memory=True": {"pin_memory": True}, "neither": {}}
    loaders = {name: loader(work, to="torch", **options) for name, options in ways.items()}
    alone, shares = [], {name: [] for name in ways}
    for _ in range(3):
        alone.append(rate(itertools.repeat(resident), step))
        for name, batches in loaders.items():
            shares[name].append(rate(endless(batches), step) / alone[-1])
    print(f"  ResNet-50 on a batch that is on the GPU already: {statistics.median(alone):,.0f} samples/s")
    for name, found in shares.items():
        print(f"  {name}: {statistics.median(found):.0%} of that")


def report_scaling(work, **options):
    counts = [count for count in (1, 2, 4, 8, 16, 32, 64) if count <= len(os.sched_getaffinity(0))]
    rates = []
    for count in counts:
        with loader(work, num_workers=count, **options) as batches:
            rates.append(rate(endless(batches)))
    shown = (f"{count}: {one:,.0f} ({one / rates[0]:.1f}x)" for count, one in zip(counts, rates, strict=True))
    print(f"  {options or 'NumPy'}: samples/s by workers: {', '.join(shown)}")


def main():
    if not torch.cuda.is_available():
        raise SystemExit("This needs a CUDA device, and a build of torch that can use it.")
    # JAX would otherwise take most of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    print(f"{torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        for name, work in write_data(Path(folder)).items():
            print(name)
            check_torch(work)
            if importlib.util.find_spec("jax"):
                check_jax(work)
            report_memory(work)
            report_scaling(work)
            report_scaling(work, to="torch", device="cuda")
            if name == "photos":
                report_overlap(work)


if __name__ == "__main__":
    main()
