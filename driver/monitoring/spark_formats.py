"""Describes gpuyard's applications in the formats that Spark's and YARN's clients expect."""

import re
import time

from gpuyard.model.json import to_json
from gpuyard.model.states import AppState
from gpuyard.model.views import AppSummary, AppView

SPARK_VERSION = "4.0.0"
"""The Spark release whose protocol is imitated. Clients only display it."""


def spark_id(app: AppSummary, kind: str = "driver") -> str:
    return f"{kind}-{time.strftime('%Y%m%d%H%M%S', time.gmtime(app.submitted_at))}-{app.id:04}"


def driver_state(app: AppSummary) -> str:
    if app.state is AppState.ACCEPTED:
        return "SUBMITTED" if app.started_at is None else "RELAUNCHING"
    return "ERROR" if app.state is AppState.FAILED and app.started_at is None else app.state


def spark_json(value: object) -> str:
    """Formats JSON as Java's Jackson library does, because Airflow parses it line by line."""
    return re.sub(r'(?m)^( *"(?:[^"\\]|\\.)*"): ', r"\1 : ", to_json(value, indent=True).decode())


def spark_reply(action: str, **fields: object) -> str:
    fields |= {"action": action, "serverSparkVersion": SPARK_VERSION}
    return spark_json({name: value for name, value in sorted(fields.items()) if value is not None})


def status_reply(submission_id: str, app: AppView) -> str:
    worker = next((c.worker for c in reversed(app.containers) if c.group != "executor"), None)
    state = driver_state(app)
    return spark_reply(
        "SubmissionStatusResponse",
        success=True,
        submissionId=submission_id,
        driverState=state,
        workerId=worker,
        workerHostPort=worker and f"{worker}:0",
        message=app.reason if state == "ERROR" else None,
    )


def kill_reply(submission_id: str, before: AppSummary) -> str:
    message = f"Kill request for {submission_id} submitted"
    if before.state.ended:
        message = f"Driver {submission_id} has already finished or does not exist"
    fields = {"success": not before.state.ended, "submissionId": submission_id, "message": message}
    return spark_reply("KillSubmissionResponse", **fields)
