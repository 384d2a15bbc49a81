"""The index of a log, and the reading of both streams in order, on real files."""

import random

import msgspec
import pytest

from gpuyard.driver.client.follow import STREAMS, Output, last_lines
from gpuyard.wire.messages.control import LogEnd
from gpuyard.wire.messages.relayed import SKIP, LogData, ReadLog
from gpuyard.worker.files import log_reader, logs


def write(folder, writes, limit=1 << 30, index_bytes=1 << 30):
    writers = [logs.LogWriter(str(folder), stream, limit) for stream in STREAMS]
    index, offsets = logs.IndexWriter(str(folder), index_bytes), [0, 0]
    for number, (stream, data) in enumerate(writes, 1):
        index.mark(number, offsets)
        writers[stream].write(data)
        offsets[stream] += len(data)
    for each in (*writers, index):
        each.close()


def read(folder, offsets=(0, 0), **first):
    found = []
    for _ in range(1000):
        data = log_reader.read(str(folder), ReadLog("1-1", offsets, **first))
        found += data.in_order()
        offsets, first = data.offsets, {}
        if data.caught_up:
            return found
    raise AssertionError("the reader makes no progress")


def joined(pieces, stream=None):
    return b"".join(piece[1] for piece in pieces if stream in (None, piece[0]))


def numbered(count, width=0):
    rng = random.Random(count)
    return [(rng.randrange(2), b"%d%s\n" % (n, b"." * width)) for n in range(count)]


@pytest.mark.parametrize(("count", "width"), [(0, 0), (1, 0), (10_000, 0), (60, 70_000)])
def test_order_and_times_survive_the_limits_of_a_read_and_of_a_segment(tmp_path, count, width):
    write(tmp_path, writes := numbered(count, width), limit=6 << 20)
    found = read(tmp_path)
    assert joined(found) == joined(writes)
    assert all(writes[int(at) - 1][0] == stream for stream, _, at in found)
    assert joined(read(tmp_path, (SKIP, 0))) == joined(writes, 1)


def test_a_full_index_is_thinned_evenly_and_its_newest_marks_stay(tmp_path):
    write(tmp_path, writes := numbered(20_000), index_bytes=400 * logs.MARK.size)
    assert (tmp_path / "index").stat().st_size <= 400 * logs.MARK.size
    found = read(tmp_path)
    assert [joined(found, n) for n in (0, 1)] == [joined(writes, n) for n in (0, 1)]
    assert joined(found).endswith(joined(writes[-100:]))
    assert max(abs(int(n) - at) for at, n in enumerate(joined(found).split())) < 1000


@pytest.mark.parametrize("index", [None, b"x", bytes(2400), random.Random(0).randbytes(2400)])
def test_a_missing_or_damaged_index_loses_no_output(tmp_path, index):
    write(tmp_path, writes := numbered(100))
    (tmp_path / "index").unlink() if index is None else (tmp_path / "index").write_bytes(index)
    found = read(tmp_path)
    assert [joined(found, n) for n in (0, 1)] == [joined(writes, n) for n in (0, 1)]


def test_output_that_was_dropped_or_never_written_does_not_hold_up_the_other_stream(tmp_path):
    write(tmp_path, writes := numbered(20_000), limit=8000)
    text = joined(read(tmp_path))
    assert text.count(b"bytes dropped here") == 2 and text.endswith(joined(writes[-500:]))
    for path in tmp_path.glob("stdout*"):
        path.unlink()
    assert joined(read(tmp_path)).endswith(joined(writes[-500:], 1))


@pytest.mark.parametrize("seed", range(20))
def test_the_worker_and_the_client_find_the_same_last_lines(tmp_path, seed):
    rng = random.Random(seed)
    writes = [
        (rng.randrange(2), bytes(rng.choices(b"ab\n", k=rng.randint(1, 6)))) for _ in range(20)
    ]
    write(tmp_path, writes, limit=160)
    lines, unfinished = [], [b"", b""]
    for at, (stream, data) in enumerate(writes):
        *whole, unfinished[stream] = (unfinished[stream] + data).split(b"\n")
        lines += [(stream, line + b"\n") for line in whole]
        if unfinished[stream] and all(later != stream for later, _ in writes[at + 1 :]):
            lines.append((stream, unfinished[stream]))
    outputs = [Output(None, STREAMS[stream], data) for stream, data in writes]
    for count in (0, 1, 2, 5, 1000):
        found, wanted = read(tmp_path, tail_lines=count), lines[-count:] if count else []
        assert [joined(found, n) for n in (0, 1)] == [joined(wanted, n) for n in (0, 1)]
        assert b"".join(each.data for each in last_lines(outputs, count)) == joined(found)


def test_the_last_lines_of_a_huge_log_are_found_without_reading_it(tmp_path):
    with open(tmp_path / "stdout", "wb") as file:
        file.seek(1 << 40)
        file.write(b"\none\ntwo\n")
    data = log_reader.read(str(tmp_path), ReadLog("1-1", tail_lines=2))
    assert data.tailed and data.streams == (b"one\ntwo\n", b"")


def test_a_flood_on_one_stream_leaves_the_other_its_share_of_the_end(tmp_path):
    writes = [(1, b"the reason\n"), *((0, b"%d\n" % n) for n in range(20_000))]
    write(tmp_path, writes)
    held = logs.EndBuffer()
    for at, (stream, data) in enumerate(writes, 1):
        held.add(stream, data, at)
    for end in (msgspec.convert(held.snapshot(True), LogEnd), log_reader.read_end(str(tmp_path))):
        assert end.streams[1] == b"the reason\n" and end.offsets == (len(joined(writes, 0)), 11)
        assert logs.END_BYTES - 20 < sum(map(len, end.streams)) <= logs.END_BYTES
        *_, last = LogData(end.streams, end.offsets, True, True, pieces=end.pieces).in_order()
        assert last == (0, b"19999\n", 20_001)
        assert joined(writes, 0).endswith(b"\n" + end.streams[0])
