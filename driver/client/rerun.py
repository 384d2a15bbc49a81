"""Implements `Client.rerun`."""

from typing import TYPE_CHECKING

from gpuyard.model import keys
from gpuyard.model.errors import GpuyardError
from gpuyard.model.states import AppState, label, parse_id
from gpuyard.wire.messages import replies, requests

from ..submission.job_spec import JobOptions
from ..submission.rerun import rerun_spec

if TYPE_CHECKING:
    from .client import App, Client

_UNFINISHED = (AppState.FAILED, AppState.KILLED)


def rerun(
    client: "Client", app_id: int | str, failed: bool, key: str | None, options: JobOptions
) -> "App":
    number, index = parse_id(app_id)
    old, view = (
        client.call(requests.GetSpec(number), replies.StoredSpec).spec,
        client.status(app_id),
    )
    indices = None if index is None else [index]
    if failed and view.elements is not None:
        ids = (element.id for state in _UNFINISHED for element in client.elements(number, state))
        if not (indices := sorted(parse_id(each)[1] or 0 for each in ids)):
            raise GpuyardError(f"no element of application {view.id} has failed or been killed")
    elif failed and view.state not in _UNFINISHED:
        raise GpuyardError(f"application {view.id} has not failed: it is {label(view.state)}")
    spec = rerun_spec(old, indices, options, client.ship)
    for file in spec.files():
        if not client.call(requests.PutFile(file.digest, file.size), replies.FileStatus).complete:
            raise GpuyardError(
                f"the master no longer has {file.name.decode(errors='replace')}, which the job "
                f"shipped ({keys.KEEP_FILES.name}). Send it again with --upload or --files"
            )
    return client.submit_spec(spec, key)
