import socket
from collections import namedtuple

import msgspec
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.master.storage.store import MIGRATIONS, Store
from gpuyard.model.errors import BadInput, Denied, GpuyardError
from gpuyard.wire import home
from gpuyard.wire.address import parse_url
from gpuyard.wire.codec import VERSION, Decoder, Malformed
from gpuyard.wire.messages import requests
from gpuyard.wire.tokens import KeyPair, Token

decode = Decoder(requests.Request)
TOKEN = Token(KeyPair(b"s" * 32).public, KeyPair(b"h" * 32))


def test_a_token_survives_pasting():
    text = TOKEN.reveal()
    parsed = Token.parse(f"  {text[:40]}\r\n{text[40:]} \r\n", "the test")
    assert (parsed.server_key, parsed.holder.secret) == (TOKEN.server_key, b"h" * 32)


@pytest.mark.parametrize("damage", [lambda t: t[:-1], lambda t: t[:9] + "0" + t[10:], str.upper])
def test_a_damaged_token_says_so_without_showing_itself(damage):
    with pytest.raises(Denied, match="the token in FILE") as caught:
        Token.parse(damage(TOKEN.reveal()), "FILE")
    assert TOKEN.reveal()[50:70] not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "addresses"),
    [
        ("gpuyard://h:1", [("h", 1)]),
        (" SPARK://h1:1,h2:2/ ", [("h1", 1), ("h2", 2)]),
        ("h", [("h", 7077)]),
        ("[::1]:9", [("::1", 9)]),
    ],
)
def test_master_urls(url, addresses):
    assert list(parse_url(url)) == addresses


@pytest.mark.parametrize("url", ["", "yarn", "k8s://h:1", "h:0", "h:70000", "h:1/path", "u@h:1"])
def test_bad_master_urls(url):
    with pytest.raises(BadInput, match="gpuyard://HOST:7077"):
        parse_url(url)


def test_a_newer_peers_extra_fields_are_ignored_and_another_version_is_named():
    body = {"type": "Kill", "app": 7, "added_later": [1]}
    assert decode(msgspec.msgpack.encode([VERSION, 3, body])) == (3, requests.Kill(7))
    with pytest.raises(Malformed, match="protocol version 99") as caught:
        decode(msgspec.msgpack.encode([99, 3, body]))
    assert caught.value.ref == 3


@given(st.binary(max_size=60))
def test_noise_is_malformed_and_nothing_worse(noise):
    for frame in (noise, b"\x93\x01\x01" + noise, b"\x93\x01\x01" + b"\x91" * 100_000 + noise):
        with pytest.raises(Malformed):
            decode(frame)


@pytest.fixture
def nfs_home(tmp_path, monkeypatch):
    Mount = namedtuple("Mount", "mountpoint fstype")
    mounts = [Mount("/", "ext4"), Mount(str(tmp_path), "nfs4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setenv("GPUYARD_HOME", str(tmp_path / "home"))
    return tmp_path


def test_state_is_kept_off_a_network_home(nfs_home):
    stand_in = home.local_disk()
    try:
        assert not stand_in.is_relative_to(nfs_home)
        assert stand_in.stat().st_mode & 0o777 == 0o700
    finally:
        stand_in.rmdir()
    with pytest.raises(GpuyardError, match="network file system"):
        Store(nfs_home / "state")


def test_a_shared_home_leads_other_hosts_to_the_master_and_its_own_to_loopback():
    saved = home.Saved(1, "gpuyard://head:7077", loopback_on=socket.gethostname())
    assert saved.addresses() == (("127.0.0.1", 7077),)
    saved.loopback_on = "head"
    assert saved.addresses() == (("head", 7077),)


def test_a_store_from_a_newer_release_or_a_damaged_one_is_refused_and_kept(tmp_path):
    store = Store(tmp_path / "new")
    store.db.rows(f"PRAGMA user_version={len(MIGRATIONS) + 1}")
    store.close()
    with pytest.raises(GpuyardError, match="Upgrade gpuyard"):
        Store(tmp_path / "new")
    (tmp_path / "state.db").write_bytes(b"not a database" * 100)
    with pytest.raises(GpuyardError, match="left as it is"):
        Store(tmp_path)
    assert (tmp_path / "state.db").read_bytes() == b"not a database" * 100


def test_a_folder_that_holds_other_things_keeps_its_mode(tmp_path):
    for name in ("empty", "shared/other"):
        (tmp_path / name).mkdir(parents=True)
    for name, mode in (("empty", 0o700), ("shared", 0o777)):
        (tmp_path / name).chmod(0o777)
        Store(tmp_path / name).close()
        assert (tmp_path / name).stat().st_mode & 0o777 == mode
        assert (tmp_path / name / "state.db").stat().st_mode & 0o077 == 0
