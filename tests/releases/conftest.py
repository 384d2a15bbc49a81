import pytest

from tests.releases.installation import Installation, package
from tests.releases.pinned import FIRST, RELEASES


def packages(tmp_path_factory):
    """The folder in which each release is unpacked and compiled, once for the whole session."""
    return tmp_path_factory.getbasetemp() / "releases"


def install(tmp_path_factory, release):
    files = package(packages(tmp_path_factory), release)
    return Installation(tmp_path_factory.mktemp("installation"), files)


@pytest.fixture
def old(tmp_path_factory):
    """An `Installation` of the first release. It needs no other fixture of this file."""
    return install(tmp_path_factory, FIRST)


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def earlier(tmp_path_factory, release):
    """An `Installation` of each pinned release in turn. The test may upgrade it."""
    return install(tmp_path_factory, release)


@pytest.fixture
def today(tmp_path_factory):
    """An `Installation` of a copy of the working tree."""
    return install(tmp_path_factory, None)


@pytest.fixture
def todays_files(tmp_path_factory):
    """What to give `Installation.install` for an upgrade in place."""
    return package(packages(tmp_path_factory))
