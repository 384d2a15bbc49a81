"""gpuyard's own words to a person, which go to stderr and never to stdout."""

from gpuyard.model.text import escaped


def printable(text: str) -> str:
    """Other people's text, with anything that a terminal would obey spelled out instead."""
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() else c.encode("unicode_escape").decode() for c in escaped(text)
    )


def notify(text: str) -> None:
    """Through `logging`, so that a program can redirect or silence the logger "gpuyard"."""
    import logging

    logging.getLogger("gpuyard").warning("gpuyard: %s", printable(text))
