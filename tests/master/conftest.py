import pytest

from tests.support.sim import Sim


@pytest.fixture
def make_sim(tmp_path):
    made = []

    def make(settings=None):
        made.append(Sim(tmp_path / str(len(made)), settings))
        return made[-1]

    yield make
    for sim in made:
        sim.store.close()


@pytest.fixture
def sim(make_sim):
    return make_sim()
