"""Today's code reads everything that an earlier release wrote, with no value lost or changed."""

import base64
import json

import msgspec
import pytest

from tests.releases import internals, reading
from tests.releases.values import losses, plain


def samples(release, kind):
    lines = (release.folder / "samples.jsonl").read_text().splitlines()
    found = [sample for sample in map(json.loads, lines) if kind in sample]
    assert found
    return found


def test_the_sqlite_store(release, tmp_path):
    read = reading.read_store(reading.copy_state(release.folder, tmp_path))
    assert losses(release.reading("sqlite"), read) == []


def test_the_postgresql_store(release, postgres):
    read = reading.read_store(reading.restore_dump(release.folder, postgres))
    assert losses(release.reading("postgres"), read) == []


def test_the_workers_folders(release, tmp_path):
    read = reading.read_workers(reading.copy_workers(release.folder, tmp_path))
    assert losses(release.reading("workers"), read) == []


def test_tokens_and_saved_logins(release):
    assert losses(release.reading("credentials"), reading.read_credentials(release.folder)) == []


def test_every_kind_of_stored_record(release):
    for sample in samples(release, "record"):
        read = msgspec.json.decode(sample["json"], type=internals.record_type(sample["record"]))
        assert losses(sample["read"], plain(read), f"{sample['record']} ({sample['sample']})") == []


def test_every_message_is_read_and_sent_as_before(release):
    decoders = {name: internals.wire("Decoder")(internals.wire(name)) for name in internals.UNIONS}
    for sample in samples(release, "message"):
        frame, name = base64.b64decode(sample["frame"]), f"{sample['message']} ({sample['sample']})"
        for union in sample["accepted_by"]:
            ref, message = decoders[union](frame)
            assert losses(sample["read"], plain(message), name) == []
            sent = internals.wire("encode")(message, ref)
            assert losses(*map(msgspec.msgpack.decode, (frame, sent)), name) == []


class Before(msgspec.Struct):
    grace_s: float = 10
    env: dict[str, str] = {}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ([("grace_s", float, 10), ("env", dict, {}), ("added", int, 0)], []),
        ([("grace_s", float, 30), ("env", dict, {})], [".grace_s was 10, and is 30"]),
        ([("grace", float, 10), ("env", dict, {})], [".grace_s is gone"]),
        (
            [("grace_s", float, 10), ("env", dict, msgspec.field(default_factory=lambda: {1: 2}))],
            [".env was [], and is [[1, 2]]"],
        ),
    ],
)
def test_the_comparison_allows_new_fields_and_nothing_else(fields, expected):
    now = msgspec.json.decode("{}", type=msgspec.defstruct("Now", fields))
    assert losses(plain(Before()), plain(now)) == expected
