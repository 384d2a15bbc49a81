"""Colour means load or state, and never alone: each has a word or a number beside it."""

from rich.style import Style
from rich.text import Text
from textual.color import Color
from textual.theme import Theme

from gpuyard.driver.host.notices import printable
from gpuyard.driver.monitoring.cluster_cache import Use
from gpuyard.model.states import label

_TONES = {  # on dark, and on light
    "plain": ("#dfe3e8", "#1c2127"),
    "faint": ("#8d97a3", "#5f6975"),
    "good": ("#5fd08a", "#15703a"),
    "busy": ("#7ab3ff", "#1b5fbd"),
    "warn": ("#f0bb4e", "#8a5a00"),
    "odd": ("#d79bf5", "#8a35b5"),
    "bad": ("#ff8585", "#bd2424"),
}
_MEANINGS = {
    "good": [Use.FREE, "RUNNING", "ALIVE"],
    "warn": [Use.IDLE, "ACCEPTED", "ALLOCATED", "LAUNCHING", "UNKNOWN", "DRAINING", "DRAINED"],
    "odd": [Use.FOREIGN, "KILLED"],
    "bad": [Use.UNHEALTHY, "FAILED", "LOST", "DEAD"],
    "faint": [Use.OFFLINE, "FINISHED", "EXITED"],
}
_TONE_OF = {meaning: tone for tone, meanings in _MEANINGS.items() for meaning in meanings}

THEMES = [
    Theme(
        name,
        _TONES["busy"][light],
        accent=_TONES["busy"][light],
        error=_TONES["bad"][light],
        foreground=_TONES["plain"][light],
        background=paper,
        surface=paper,
        panel=panel,
        dark=not light,
    )
    for light, (name, paper, panel) in enumerate(
        [("dark", "#14171b", "#232930"), ("light", "#fbfbfc", "#e6e9ee")]
    )
]

Cell = str | tuple[str, str]
"""Text, or text and its tone. A state or a use stands for its tone."""

_BARS = " ▏▎▍▌▋▊▉█"
_SPARKS = "▁▂▃▄▅▆▇█"


class Palette:
    def __init__(self, dark: bool) -> None:
        self._colours = {tone: Color.parse(pair[not dark]) for tone, pair in _TONES.items()}
        self._paper = Color.parse(THEMES[not dark].background or "")
        self.cursor = self.tint("busy", 0.25) + Style(bold=True)

    def _colour(self, tone: str) -> Color:
        return self._colours.get(_TONE_OF.get(tone, tone), self._colours["plain"])

    def __getitem__(self, tone: str) -> Style:
        return Style(color=self._colour(tone).rich_color)

    def tint(self, tone: str, strength: float) -> Style:
        return Style(bgcolor=self._paper.blend(self._colour(tone), strength).rich_color)

    def solid(self, tone: str) -> Style:
        colour = self._colour(tone).rich_color
        return Style(color=self._paper.rich_color, bgcolor=colour, bold=True)

    def text(self, *cells: Cell) -> Text:
        """The one way by which users' words reach the screen."""
        text = Text()
        for cell in cells:
            words, tone = (cell, "plain") if isinstance(cell, str) else cell
            text.append(printable(words), self[tone])
        return text


def state(value: str) -> Cell:
    return label(value), value


def bar(part: float, width: int) -> str:
    whole, eighths = divmod(round(min(1, max(0, part)) * width * 8), 8)
    return ("█" * whole + _BARS[eighths].strip()).ljust(width, "·")


def sparkline(values: list[int], most: float) -> str:
    return "".join(_SPARKS[min(7, round(7 * value / max(1, most)))] for value in values)
