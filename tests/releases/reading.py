"""Reads all that is in a release's stored files, with whichever gpuyard is imported.

The release runs these functions when it is pinned, and the tests run them again with today's code.
"""

import shutil
import socket
from contextlib import closing

import msgspec
import psycopg

from tests.releases import internals
from tests.releases.values import plain

HOST = "head"
"""The name of the machine on which the data was written."""
MANY = 1000


def copy_state(source, folder):
    return shutil.copytree(source / "state", folder / "state")


def restore_dump(source, postgres):
    url = postgres.database()
    with psycopg.connect(url, autocommit=True) as db:
        db.execute((source / "postgres.sql").read_text())
    return url


def copy_workers(source, folder):
    """A worker's folder is named after its host, so each copy takes this machine's name."""
    for each in (source / "workers").iterdir():
        name = each.name.replace(f"@{HOST}", f"@{socket.gethostname()}")
        shutil.copytree(each, folder / "workers" / name)
    return folder / "workers"


def read_store(where):
    with closing(internals.open_store(where)) as store:
        loaded, blobs = store.load(), store.db.blobs
        live = {record.id: spec for record, spec in loaded.apps}
        apps = store.apps(True, 0, MANY)
        ids = [app.id for app in apps]
        runs = [run for app in ids for run in store.containers(app, 0, MANY, None)]
        arrays = sorted({(run.app, run.index) for run in runs if run.index is not None})
        files = sorted(entry[:3] for entry in blobs.listing())
        found = {
            "secret": [store.secret()],
            "last id": [loaded.last_app_id],
            "applications": apps,
            "specs": [live.get(app) or store.spec(app) for app in ids],
            "containers": runs,
            "live applications": list(live),
            "live containers": [run.id for run in loaded.containers],
            "ended applications": sorted(app.id for app in store.latest_ended(MANY)),
            "ids by key": [store.submitted(app.user, app.key) for app in apps],
            "runs of elements": [[run.id for run in store.runs_of(*each)] for each in arrays],
            "failed elements": [store.elements_that_ended(app, "FAILED", 0, MANY) for app in ids],
            "news": [run.id for app in ids for run in store.news(app, 0, MANY)],
            "workers": loaded.workers,
            "accounts": loaded.accounts,
            "tokens": store.tokens(),
            "audit": store.audit(MANY),
            # The order in which a database adds up numbers can change their last digits.
            "usage": sorted((*who, round(used)) for *who, used in store.usage(0, 1e11)),
            # The store's own query ignores a reservation once it is a day old.
            "reserved": store.db.rows("SELECT id, owner, at FROM reserved ORDER BY id"),
            "files": [(*file, blobs.read(*file[:2], 0)) for file in files],
        }
        return {name: plain(value) for name, value in found.items()}


def read_workers(base):
    found = {"instances": [], "records": [], "exits": []}
    for path in sorted(base.glob("*/*/instance")):
        name, cluster_id = path.parts[-3].partition("@")[0], path.parent.name
        with closing(internals.open_work_folder(base, name, cluster_id)) as folder:
            found["instances"].append((name, folder.instance))
            found["records"] += folder.records()
            for saved in sorted(path.parent.glob("apps/*/*/exit.json")):
                container = "-".join(saved.parts[-3:-1])
                data = (folder.container(container) / saved.name).read_bytes()
                end = msgspec.json.decode(data, type=internals.exit_file_type())
                found["exits"].append((container, end))
    return {name: plain(value) for name, value in found.items()}


def read_credentials(source):
    texts = msgspec.json.decode((source / "tokens.json").read_bytes())
    tokens = {name: internals.parse_token(text) for name, text in texts.items()}
    found = {
        "saved": [internals.load_saved(source / name) for name in ("login.json", "local.json")],
        "tokens": [
            (name, token.cluster_id, token.server_key, token.holder.public_text, token.reveal())
            for name, token in tokens.items()
        ],
    }
    return {name: plain(value) for name, value in found.items()}
