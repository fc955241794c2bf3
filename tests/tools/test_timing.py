import time

import pytest

import batchwell as bw
from batchwell import transforms as T
from batchwell.tools.timing import time_loader
from tests.tools.samples import noise

DATA = bw.from_arrays({"x": noise(10, 4)})


def test_a_slow_transform_is_named_as_the_bottleneck():
    def slow(batch):
        time.sleep(0.1)
        return batch

    timing = time_loader(bw.Loader(DATA, 5, transforms=[T.PerBatch(slow)], num_workers=0), 0.25)
    assert timing.bottleneck == "transform"
    assert "cache" in timing.advice[0]
    assert timing.samples % 5 == 0
    assert timing.samples_per_second == timing.samples / timing.seconds <= 50
    assert timing.first_batch_seconds >= 0.1


def test_a_loader_with_no_batches_is_refused():
    with pytest.raises(ValueError, match="no batches"):
        time_loader(bw.Loader(DATA, 11, drop_last=True), 1)
