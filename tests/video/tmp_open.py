import batchwell as bw
from batchwell.dataset.memory import TextColumn
from batchwell.dataset.table import Source, Table
from batchwell.formats.columns.file_bytes import FileBytes
from batchwell.formats.columns.video import video_column


def open_videos(path, **options):
    paths = sorted(path.rglob("*.*")) if path.is_dir() else [path]
    files = FileBytes("/", TextColumn(list(map(str, paths))), 10**8)
    return bw.Dataset(Source(str(path), "folder", Table({"video": video_column(files, **options)})))
