"""A page of things to choose from. The selection is a thing, wherever it moves to."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.geometry import Size

from .page import Page, Shared

T = TypeVar("T")


class Grid(Page, Generic[T]):
    """Things stand side by side in bands, and bands beneath a heading."""

    BINDINGS = [  # noqa: RUF012
        Binding("left", "sideways(-1)", "Move", show=False),
        Binding("right", "sideways(1)", "Move", show=False),
    ]
    band_lines = 1

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self.bands: Sequence[Sequence[T]] = ()
        self.band = self.column = 0
        self._chosen: Hashable = None

    def key_of(self, thing: T) -> Hashable:
        raise NotImplementedError

    def heading(self) -> Text:
        raise NotImplementedError

    def draw(self, band: int, line: int) -> Text:
        raise NotImplementedError

    def if_empty(self) -> str:
        raise NotImplementedError

    def column_at(self, x: int) -> int:
        return 0

    def heading_clicked(self, x: int) -> None:
        pass

    @property
    def selected(self) -> T | None:
        if not self.bands:
            return None
        things = self.bands[self.band]
        return things[min(self.column, len(things) - 1)]

    def in_sight(self) -> range:
        first = self.scroll_offset.y // self.band_lines
        return range(first, min(len(self.bands), first + self.size.height // self.band_lines + 1))

    def show(self, bands: Sequence[Sequence[T]]) -> None:
        self.bands, was_at = bands, self.band
        self.band = max(0, min(was_at, len(bands) - 1))
        if self._chosen is not None and self._key() != self._chosen:
            places = (
                (band, column)
                for band, things in enumerate(bands)
                for column, thing in enumerate(things)
                if self.key_of(thing) == self._chosen
            )
            self.band, self.column = next(places, (self.band, self.column))
        self._chosen = self._key()
        self.virtual_size = Size(self.width, 1 + len(bands) * self.band_lines)
        if self.scroll_offset.y or (self.band + 1) * self.band_lines >= self.size.height:
            # The screen holds still around the selection.
            self._scroll(self.scroll_offset.y + (self.band - was_at) * self.band_lines)
        self.refresh()
        self.post_message(self.Changed())

    def start_over(self) -> None:
        self._chosen, self.band, self.column = None, 0, 0
        self._scroll(0)

    def _key(self) -> Hashable:
        return None if (thing := self.selected) is None else self.key_of(thing)

    def _scroll(self, y: int) -> None:
        if y != self.scroll_offset.y:
            self.scroll_to(y=y, animate=False, immediate=True, force=True)

    def line(self, y: int) -> Text:
        if not self.bands:
            loaded = self.shared.cache.loaded
            why = "Nothing matches the filter." if self.filter else self.if_empty()
            return self.shared.palette.text(
                (f"  {why if loaded else 'Loading…'}" * (y == 1), "faint")
            )
        if y == 0:
            return self.heading()
        band, line = divmod(self.scroll_offset.y + y - 1, self.band_lines)
        return self.draw(band, line) if band < len(self.bands) else Text()

    def select(self, band: int, column: int) -> None:
        self.band, self.column = max(0, min(band, len(self.bands) - 1)), column
        self._chosen = self._key()
        top, room = self.band * self.band_lines, self.size.height - 1 - self.band_lines
        self._scroll(min(top, max(self.scroll_offset.y, top - room)))
        self.refresh()
        self.post_message(self.Changed())

    def action_move(self, steps: int) -> None:
        self.select(self.band + steps, self.column)

    def action_turn(self, pages: int) -> None:
        self.action_move(pages * max(1, (self.size.height - 1) // self.band_lines))

    def action_sideways(self, steps: int) -> None:
        last = len(self.bands[self.band]) - 1 if self.bands else 0
        self.select(self.band, max(0, min(last, min(last, self.column) + steps)))

    def on_click(self, event: events.Click) -> None:
        band = (self.scroll_offset.y + event.y - 1) // self.band_lines
        if event.y == 0:
            self.heading_clicked(event.x)
        elif band < len(self.bands):
            self.select(band, self.column_at(event.x))
            if event.chain == 2:
                self.post_message(self.Entered())
