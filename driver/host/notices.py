"""Prints gpuyard's own notices and warnings, which go to stderr and never to stdout."""

from gpuyard.model.text import escaped


def printable(text: str) -> str:
    """Escapes control characters, so that other people's text is safe to show on a terminal."""
    if text.isprintable():
        return text
    shown = (c if c.isprintable() else c.encode("unicode_escape").decode() for c in escaped(text))
    return "".join(shown)


def notify(text: str) -> None:
    """Logs a notice. A program can redirect or silence notices through the logger "gpuyard"."""
    import logging

    logging.getLogger("gpuyard").warning("gpuyard: %s", printable(text))
