"""Names the columns of the tables that `chunks` hands to `chunk_kernels`.

- A table of chunks lists those that were written, sorted by key. Keys count chunks with the axis of rows outermost.
- A run is a stretch of chunks with consecutive keys, all wanted for the same rows. Their table ends with an extra
  run, which holds only the total of picks.
- A pick is one wanted row: its byte offset in each chunk of its run, and its byte offset in the result. With a third
  number, it is a range of that many bytes instead.
- A job is one chunk of a run, to fetch, decode and copy from.
- A layout is the shape of an array and of its chunks, and the rows of a table of codecs that apply to it.
"""

# SKIPPED has a bit for each codec that was not applied to the chunk.
KEY, OFFSET, SIZE, SKIPPED = range(4)

# With a SPAN, only that many bytes of each unfiltered chunk are read, after SKIP.
RUN_COLUMNS = 6
FIRST_KEY, KEY_COUNT, FIRST_PICK, SKIP, SPAN, LAYOUT = range(RUN_COLUMNS)

# These are rows and not columns, so that a store can take the first three as they are. ENTRY is in the table of chunks.
JOB_ROWS = 5
JOB_FILE, JOB_OFFSET, JOB_SIZE, JOB_RUN, JOB_ENTRY = range(JOB_ROWS)

# From SHAPE on come the shape of the array and then that of its chunks.
FIRST_CODEC, STOP_CODEC, CHUNK_BYTES, SHAPE = range(4)
