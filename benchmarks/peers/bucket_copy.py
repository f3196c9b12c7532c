"""Copy a folder within an S3 bucket through obstore, in parallel parts: BUCKET FROM TO"""

import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import obstore
from obstore.store import S3Store

PART_BYTES, PARTS_AT_ONCE, FILES_AT_ONCE = 8 << 20, 16, 32


def main(bucket, source, dest):
    store = S3Store(bucket, client_options={"allow_http": True})
    files = store.list(source).collect()
    large = sum(file["size"] > PART_BYTES for file in files)
    ahead = max(2, PARTS_AT_ONCE // max(1, large))
    readers = ThreadPoolExecutor(PARTS_AT_ONCE)

    def copy(file):
        old, size = file["path"], file["size"]
        new = dest + old.removeprefix(source)
        if size <= PART_BYTES:
            store.put(new, store.get(old).buffer(), use_multipart=False)
            return
        parts = deque()
        with obstore.open_writer(store, new, buffer_size=PART_BYTES, max_concurrency=ahead) as out:
            for start in range(0, size, PART_BYTES):
                end = min(start + PART_BYTES, size)
                parts.append(readers.submit(store.get_range, old, start=start, end=end))
                if len(parts) > ahead:
                    out.write(parts.popleft().result())
            for part in parts:
                out.write(part.result())

    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        list(pool.map(copy, files))


main(*sys.argv[1:])
