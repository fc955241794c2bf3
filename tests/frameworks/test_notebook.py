"""What a real Jupyter kernel sends to its notebook."""

import re
from xml.etree import ElementTree

import pytest

manager = pytest.importorskip("jupyter_client.manager")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Return a function that runs a cell, and returns the HTML of each output or update."""
    kernel = manager.KernelManager(transport="ipc", ip=str(tmp_path_factory.mktemp("kernel") / "socket"))
    kernel.start_kernel()
    client = kernel.client()
    client.start_channels()
    client.wait_for_ready(timeout=60)

    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return [message["content"]["data"]["text/html"] for message in messages if "data" in message["content"]]

    run("import time, numpy as np, batchwell as bw")
    yield run
    client.stop_channels()
    kernel.shutdown_kernel(now=True)


def test_a_dataset_shows_as_a_table_in_which_names_stay_text(run):
    name = '<img src=x onerror="alert(1)"> & $x$'
    (shown,) = run(f"bw.from_arrays({{{name!r}: np.zeros((5, 4, 4, 3), 'u1'), 'note': list('abcde')}}).with_source()")
    page = ElementTree.fromstring(shown.replace("<br>", "<br/>"))
    rows = [[cell.text for cell in row] for row in page.iter("tr")]
    assert [row[:3] for row in rows[1:3]] == [[name, "uint8", "(4, 4, 3)"], ["note", "text", "()"]]
    assert rows[3][0] == "file"
    assert rows[3][5].startswith("1: ")
    assert "5 rows" in page.find("p").text


def test_long_work_shows_its_progress_and_then_clears_it(run):
    slow = "bw.transforms.PerBatch(lambda x: time.sleep(0.6) or x)"
    *bars, last = run(f"_ = bw.from_arrays({{'<b>': np.arange(9)}}).mean_std('<b>', transforms=[{slow}])")
    assert re.fullmatch(r'Measuring &lt;b&gt; <progress value="9" max="9"></progress> 9/9', bars[-1])
    assert last == ""
