"""Tests that today's code keeps faith with the releases before it.

Each folder such as `v0_1_0/` pins one release. Everything in it was written by that release's own
code, so never edit or regenerate it to make a test pass.

    commit              the commit that was released
    surface.txt         its commands, settings, JSON fields, routes, Python names and so on
    samples.jsonl       encoded samples of its messages and stored records
    state/              a master's SQLite store, with its shipped files
    postgres.sql        the same cluster in PostgreSQL
    workers/            the workers' folders
    login.json, local.json, tokens.json
    readings/           what that release itself reads from the files above

To pin the next release:

1. Extend `scenario.py` so that it leaves behind any new kind of stored data, and commit that.
2. As root, run `.venv/bin/python -m tests.releases.pin COMMIT v0_2_0`. It needs `unshare`, `ip`
   and PostgreSQL.
3. Search the new folder for this machine's names and paths, in case the release stores a new kind.
4. Commit the new folder. The tests here find it by its name, and also run that release's daemons
   beside today's.

When code moves, only `internals.py` should need a change. To run the first release from any other
test, use the fixture `old` in `conftest.py`.
"""
