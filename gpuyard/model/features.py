"""Names the features that were added after release 0.1.0, so that releases can be mixed.

A worker states its features when it registers, and the master states its own in answer to `Hello`.
A peer that states none has the features of release 0.1.0. An older peer ignores a field that it
does not know, so every new field that changes a result belongs to one of these features:

- Work that *needs* a feature is refused by a master that lacks it, and is placed only on workers
  that have it. `Ask.features` lists those.
- Work that only *benefits* from a feature runs as it did before that feature, with a warning.
"""

from collections.abc import Iterable

INHERIT = "inherit"
"""A job gets `Program.inherited`."""
ATTENDED = "attended"
"""The master acts on `AppSpec.attended` and on the request `Detach`."""
RECOVER = "recover"
"""A worker obeys the order `Recover`."""

_DESCRIPTIONS = {
    INHERIT: "the submitter's umask and limits",
    ATTENDED: "ending a job when its client is killed",
    RECOVER: "finding a job whose record is lost",
}

OF_MASTER = frozenset(_DESCRIPTIONS)
OF_WORKER = frozenset({INHERIT, RECOVER})


def describe(features: Iterable[str]) -> str:
    """Describes features for a user. A feature from a later release is shown by its name."""
    return " and ".join(_DESCRIPTIONS.get(each, f"the feature {each}") for each in sorted(features))
