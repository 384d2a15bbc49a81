"""Which role may send which message, and how fast anyone may submit."""

from typing import get_args

from gpuyard.model.errors import Forbidden
from gpuyard.model.states import Role
from gpuyard.wire.codec import Message
from gpuyard.wire.messages import control
from gpuyard.wire.messages import requests as rq

_FROM_WORKER = frozenset(get_args(control.FromWorker))
_ADMIN_ONLY = {
    rq.CreateToken,
    rq.ListTokens,
    rq.RevokeToken,
    rq.ListAudit,
    rq.ReloadQueues,
    rq.Drain,
    rq.Resume,
}
_FROM_USER = frozenset(get_args(rq.Request)) - _ADMIN_ONLY - {rq.GetFile}
MAY_SEND = {
    Role.ADMIN: _FROM_WORKER | frozenset(get_args(rq.Request)),
    Role.USER: _FROM_USER,
    Role.CONTAINER: _FROM_USER,
    Role.WORKER: _FROM_WORKER | {rq.Hello, rq.GetFile},
}
_HOW_TO_GET = {
    Role.ADMIN: "an admin's token",
    Role.WORKER: "a worker's token (`gpuyard token create --worker`)",
}


def check(role: Role, message: Message) -> None:
    if type(message) not in MAY_SEND[role]:
        needed = next(each for each in reversed(Role) if type(message) in MAY_SEND[each])
        wanted = _HOW_TO_GET.get(needed, "a user's token (`gpuyard token create --user NAME`)")
        raise Forbidden(f"that takes {wanted}, and this token's role is {role}")
