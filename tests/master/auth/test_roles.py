from typing import get_args

import pytest

from gpuyard.master.auth import roles
from gpuyard.model.errors import Forbidden
from gpuyard.model.states import Role
from gpuyard.wire.codec import Message
from gpuyard.wire.messages import control, requests


def test_every_message_that_the_master_decodes_has_its_roles_listed():
    assert roles.ALLOWED_ROLES.keys() == set(get_args(requests.Request | control.FromWorker))


@pytest.mark.parametrize("role", Role)
def test_a_new_message_is_refused_until_a_role_is_named_for_it(role):
    class Invented(Message, frozen=True):
        pass

    with pytest.raises(Forbidden, match="no role is allowed to send Invented"):
        roles.check(role, Invented())
