"""Files past each limit are refused within a cap on memory."""

import sys
import zipfile

import pytest

import batchwell as bw
from tests.formats.images.samples import make_images
from tests.support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")

CAPPED = """
    import resource, sys
    import batchwell as bw
    bw.open(sys.argv[1])
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + (250 << 20),) * 2)
    for path in sys.argv[2:]:
        try:
            bw.open(path)
        except bw.DataError as error:
            print(error)
"""


def refusals(folder, sound, *names):
    make_images(folder, "a.png", "b.png")
    return run_python(CAPPED, *[folder / name for name in (sound, *names)]).splitlines()


def test_long_cells_and_wide_tables(tmp_path):
    (tmp_path / "sound.csv").write_text("id,x\na,1\n")
    (tmp_path / "quote.csv").write_text('id,x\na,1\nb,"' + ("x" * 99 + "\n") * 50_000)
    (tmp_path / "wide.csv").write_text("id" + ",x" * 70_000 + "\na.png" + ",1" * 70_000)
    (tmp_path / "keys.jsonl").write_text("".join(f'{{"{row}": 1}}\n' for row in range(50_000)))
    quote, wide, keys = refusals(tmp_path, "sound.csv", "quote.csv", "wide.csv", "keys.jsonl")
    assert "line 3: a quote" in quote
    assert "more keys than the limit of 4,096" in keys
    assert "more columns than the limit of 65,536" in wide


def test_large_workbooks(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["id"])
    book.active.append(["a"])
    book.save(tmp_path / "sound.xlsx")
    book.save(tmp_path / "packed.xlsx")
    with zipfile.ZipFile(tmp_path / "packed.xlsx", "a") as archive:
        archive.writestr("xl/more.xml", "")
        archive.getinfo("xl/more.xml").file_size = 1 << 30
    for row in range(1, 3000):
        book.active.cell(row, 16_384, 1)
    book.save(tmp_path / "sparse.xlsx")
    packed, sparse = refusals(tmp_path, "sound.xlsx", "packed.xlsx", "sparse.xlsx")
    assert "unpacks to over the limit" in packed
    assert "over the limit of 16,777,216 cells" in sparse


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_that_is_parsed_in_pieces_keeps_its_rows_and_names_a_bad_line(tmp_path, line_end):
    lines = ["n,half,word", *(f"{row},{row / 2},w{row % 7}" for row in range(120_000))]
    (tmp_path / "a.csv").write_bytes(line_end.join(lines).encode())
    batch = bw.open(tmp_path / "a.csv")[:]
    assert batch["n"].tolist() == (2 * batch["half"]).tolist() == list(range(120_000))
    assert batch["word"] == [f"w{row % 7}" for row in range(120_000)]
    lines[100_000] = "1,one and a half,w"
    (tmp_path / "a.csv").write_bytes(line_end.join(lines).encode())
    with pytest.raises(bw.DataError, match="line 100001: 'one and a half' in 'half'"):
        bw.open(tmp_path / "a.csv")


def test_a_row_may_be_longer_than_a_block(tmp_path):
    (tmp_path / "a.csv").write_text(f"n,text\n1,short\n2,{'x' * 3_000_000}\n3,short\n")
    assert list(map(len, bw.open(tmp_path / "a.csv")[:]["text"])) == [5, 3_000_000, 5]
