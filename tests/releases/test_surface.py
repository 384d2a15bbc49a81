"""Nothing that an earlier release offered in public has gone, or has changed its meaning."""

import copy

import click
import pytest

from tests.releases import internals, surface
from tests.releases.surface import commands, python_api


def promises(release):
    return (release.folder / "surface.txt").read_text().splitlines()


def test_every_promise_is_kept(release, bare):
    broken = surface.broken(promises(release), surface.describe(bare))
    assert not broken, f"{release.name} promised:\n" + "\n".join(broken)


def test_the_check_notices_a_flag_that_is_gone_or_newly_required(release):
    def broken_by(change):
        root = internals.command_line()
        worker = copy.copy(root.get_command(click.Context(root), "worker"))
        worker.params = change(worker.params)
        own = [line for line in promises(release) if line.startswith("command gpuyard worker ")]
        return surface.broken(own, set(commands.describe(worker, "gpuyard worker")))

    assert broken_by(lambda flags: [*flags, click.Option(["--new"])]) == []
    assert broken_by(lambda flags: [*flags, click.Option(["--new"], required=True)]) == [
        "command gpuyard worker requires:"
    ]
    gone = broken_by(lambda flags: [flag for flag in flags if "--cores" not in flag.opts])
    assert "command gpuyard worker --cores falls back on $SPARK_WORKER_CORES" in gone


@pytest.mark.parametrize(
    ("now", "compatible"),
    [
        (lambda worker, reason="", extra=1, *, deadline=None, more=2: None, True),
        (lambda worker="w1", reason="", deadline=None: None, True),
        (lambda reason="", worker="w1", *, deadline=None: None, False),
        (lambda name, reason="", *, deadline=None: None, False),
        (lambda worker, *, reason="", deadline=None: None, False),
        (lambda worker, reason="", *, deadline=60: None, False),
        (lambda worker, reason="", *, deadline=None, more: None, False),
        (lambda worker, reason="": None, False),
    ],
)
def test_the_check_tells_which_signatures_keep_old_calls_working(now, compatible):
    def lines(function):
        return set(python_api.describe_function("drain", function))

    before = surface.as_text(lines(lambda worker, reason="", *, deadline=None: None))
    assert (surface.broken(before.splitlines(), lines(now)) == []) == compatible
