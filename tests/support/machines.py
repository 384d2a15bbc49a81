"""Ways to start a daemon as if on another machine, or on a disk that hangs. They need root."""

import fcntl
import os
import shlex
import subprocess
from contextlib import contextmanager

import pytest

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def shell(*steps, namespaces=()):
    """A prefix for a command, to give the harness as `via`."""
    script = "; ".join([*steps, 'exec "$@"'])
    return [*(["unshare", *namespaces] if namespaces else []), "sh", "-ec", script, "-"]


def host(yard, name, machine_id=None, boot_id=None):
    """With an id of its own it is another installation, and has none of this one's hardware."""
    steps = [f"hostname {name}"]
    if machine_id:
        steps.append(f"mount --bind {yard.write(f'{machine_id}.id', machine_id)} /etc/machine-id")
        steps.append("mount -t tmpfs none /sys/class")
    if boot_id:
        file = yard.write(f"{boot_id}.boot", boot_id)
        steps.append(f"mount --bind {file} /proc/sys/kernel/random/boot_id")
    return shell(*steps, namespaces=["-um"])


def inside(process, *command, **options):
    """Runs a command in that process's mount namespace."""
    entering = ["nsenter", "-m", "-t", str(process.pid), *map(str, command)]
    return subprocess.run(entering, check=True, **options)


@contextmanager
def hung_mount(process, path):
    """A FUSE mount whose server never answers, like a dead NFS server. Only `process` sees it."""
    server = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={server},rootmode=40000,user_id=0,group_id=0,allow_other"
    try:
        inside(process, "mount", "-ict", "fuse", "-o", options, "hung", path, pass_fds=[server])
        yield
    finally:
        os.close(server)


def own_volume(yard, path):
    """A small file system at `path`, which goes when the last process that sees it has gone."""
    image = yard.folder / "volume.img"
    subprocess.run(["mkfs.ext4", "-qF", image, "64M"], check=True, capture_output=True)
    path.mkdir()
    return shell(f"mount -o loop {image} {shlex.quote(str(path))}", namespaces=["-m"])


@contextmanager
def frozen(process, path):
    """Every write to that volume hangs, and no signal ends the wait."""
    freeze, thaw = 0xC0045877, 0xC0045878
    volume = os.open(f"/proc/{process.pid}/root{path}", os.O_RDONLY)
    assert os.fstat(volume).st_dev != os.stat(path).st_dev, "that is not a volume of its own"
    try:
        fcntl.ioctl(volume, freeze, 0)
        yield
    finally:
        fcntl.ioctl(volume, thaw, 0)
        os.close(volume)
