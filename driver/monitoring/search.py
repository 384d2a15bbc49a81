"""Implements the filter that people type in `gpuyard top` and on the status page.

Every word must match. `user:ana` matches the start of that field, and any other word matches
anywhere. A leading `!` negates a word, `$` matches the end of a field, and `|` separates choices.
"""

from collections.abc import Callable

from gpuyard.model.views import AppSummary


def facts(**fields: object) -> str:
    """Encodes a row as the text that `matcher` searches. A list gives a field several values."""
    values = ((k, each) for k, v in fields.items() for each in (v if isinstance(v, list) else [v]))
    return "".join(f"\n{name}\0{value}" for name, value in values if value).lower() + "\n"


def app_facts(app: AppSummary) -> str:
    states = [app.state, "waiting" if app.state == "ACCEPTED" else "ended" * app.state.ended]
    return facts(
        id=app.id, name=app.name, user=app.user, queue=app.queue, state=states, worker=app.workers
    )


def matcher(query: str) -> Callable[[str], bool]:
    tests = []
    for word in query.lower().replace("$", "\n").split(" "):
        wanted, word = not word.startswith("!"), word.removeprefix("!")
        name, colon, value = word.partition(":")
        fields = [f"\n{name}\0{choice}" for choice in value.split("|")] if colon else []
        if choices := list(filter(None, word.split("|"))):
            tests.append((fields, choices, wanted))

    def matches(row: str) -> bool:
        for fields, choices, wanted in tests:
            found = False
            for field in fields:
                found = found or field in row
            for choice in choices:
                found = found or (choice in row and _in_a_value(choice, row))
            if found is not wanted:
                return False
        return True

    return matches


def _in_a_value(word: str, row: str) -> bool:
    at = row.find(word)
    while at >= 0 and row.rfind("\0", 0, at) < row.rfind("\n", 0, at):  # in a field's name
        at = row.find(word, at + 1)
    return at >= 0
