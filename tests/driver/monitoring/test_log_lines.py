"""A progress bar is one line, however it is drawn and wherever the pipe cuts it."""

from types import SimpleNamespace

import pytest

from gpuyard.driver.client.follow import Output
from gpuyard.driver.monitoring.log_lines import MAX_ROW_BYTES, LineAssembler

CONTAINER = SimpleNamespace(id="1-1")
NESTED = b"".join(b"\n\rinner %d\x1b[A" % n for n in range(200))


def assemble(pieces):
    assembler, lines = LineAssembler(), []
    for stream, data in pieces:
        lines += assembler.add(Output(CONTAINER, stream, data))
    return [line.data for line in lines + assembler.finish()]


@pytest.mark.parametrize("size", [1, 3, 10_000])
@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (b"a\n\n\nb\n\n", [b"a", b"", b"", b"b", b""]),
        (b"a\r\nb\r\nno newline", [b"a", b"b", b"no newline"]),
        (b"\r 1%\r50%\r99%\nnext\n", [b"99%", b"next"]),
        (b"1%\r50%\r", [b"50%"]),
        (b"\r50%\r   \r", []),
        (b"1/9\x08\x08\x082/9\n", [b"2/9"]),
        (b"\x1b[31mred\x1b[m\x1b[K\n", [b"\x1b[31mred\x1b[m"]),
        (b"\router 0" + NESTED + b"\router 1\n", [b"outer 1"]),
        (b"\router 0" + NESTED, [b"outer 0", b"inner 199"]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_left_on_the_screen(written, shown, size):
    pieces = [("stderr", written[at : at + size]) for at in range(0, len(written), size)]
    assert assemble(pieces) == shown


def test_a_finished_bar_comes_before_the_next_line_of_the_other_stream():
    pieces = [("stderr", b"\r1%\r100%\n"), ("stdout", b"done\n")]
    assert assemble(pieces) == [b"100%", b"done"]


def test_a_row_is_final_once_its_program_no_longer_goes_back_to_it():
    assembler = LineAssembler()
    for _ in range(3):
        assert assembler.add(Output(CONTAINER, "stderr", b"\x1b[A\router\n\rinner")) == []
        assert assembler.settle() == []
    assert [line.data for line in assembler.settle()] == [b"outer"]


def test_a_line_with_no_end_is_not_held_without_limit():
    (line,) = LineAssembler().add(Output(CONTAINER, "stdout", b"x" * MAX_ROW_BYTES))
    assert len(line.data) == MAX_ROW_BYTES
