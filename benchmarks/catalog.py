"""Every row of the benchmark, in the order in which they run."""

import importlib

from benchmarks import startup

WORKLOADS = (
    "fuel", "records", "gzip_rows", "gzip_auto", "zarr", "episodes", "tokens", "documents",
    "packing", "cells", "graphs", "patches", "speech", "sound_crops",
    "planet", "imagenet", "tfds", "classification", "segmentation", "detection", "dino", "timm",
    "parquet_images", "parquet_table", "tar", "s3_tar", "s3_hdf5", "small_rows", "deepcorr",
    "robot_video", "kinetics",
)  # fmt: skip
_MODULES = [*(importlib.import_module(f"benchmarks.workloads.{name}") for name in WORKLOADS), startup]
ROWS = {name: row for module in _MODULES for name, row in module.ROWS.items()}
