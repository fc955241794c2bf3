"""Cases about volumes, and about netCDF-3."""

import numpy as np
import xarray

import batchwell as bw
from benchmarks.survey.cases import case, epoch, plain_epoch, smooth

SIDE, BATCH = 64, 4


def patches_of_npy(root, rng, shape, count=200, is_mapped=True):
    """Patches that are not cached, beside those of a memory map. Unless that `is_mapped`, its pages are new to it."""
    np.save(root / "scans.npy", rng.integers(-1000, 1000, shape, dtype="i2"))
    patches = bw.open(root / "scans.npy").windows({"data": (range(SIDE),) * 3})
    rows = rng.integers(len(patches), size=count)
    places = patches.select("episode", "step")[rows]
    boxes = [
        (scan, *map(slice, corner, corner + SIDE))
        for scan, corner in zip(places["episode"], places["step"], strict=True)
    ]
    loader = bw.Loader(patches, BATCH, sampler=rows.tolist(), output="data", num_workers=0, memory=1)

    def map_file():
        mapped = np.load(root / "scans.npy", mmap_mode="r")
        return plain_epoch(lambda row: mapped[boxes[row]], count, BATCH)

    return lambda: sum(1 for _ in loader), map_file() if is_mapped else lambda: map_file()()


@case
def npy_patches(root, rng):
    return patches_of_npy(root, rng, (24, 144, 144, 100))


@case
def npy_patches_on_first_use(root, rng):
    return patches_of_npy(root, rng, (24, 144, 144, 100), count=24, is_mapped=False)


@case
def npy_patches_of_wide_volumes(root, rng):
    return patches_of_npy(root, rng, (2, 100, 512, 512))


@case
def netcdf3_records(root, rng):
    maps = {name: (("time", "lat", "lon"), smooth(rng, 2000, 32, 64)) for name in ("t2m", "rain")}
    xarray.Dataset(maps).to_netcdf(root / "era.nc", format="NETCDF3_64BIT", unlimited_dims=["time"], engine="scipy")
    opened = xarray.open_dataset(root / "era.nc", engine="scipy", cache=False)
    variables = [opened[name].variable for name in maps]
    plain = plain_epoch(lambda row: [variable[row].values for variable in variables], 2000, 64)
    return epoch(bw.open(root / "era.nc"), 64, memory=1), plain
