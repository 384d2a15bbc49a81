"""The dialogs that open over a page: a confirmation, and the help screen."""

from collections.abc import Iterable, Mapping

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Button, Static

from gpuyard.driver.host.notices import printable

FILTERS = """\
Filters
  user:ana state:running   every word must match; a field matches from its start
  !idle   worker:dgx-1$    ! reverses a word, and $ ends it
  Fields, where a view has them: id name user queue state worker gpu model

The map
  IDLE      held, and doing nothing for a long while
  FOREIGN   in use by a process that gpuyard did not put there
  SICK      taken out of service by a fault
  off       its worker is away, or drained"""


class Confirm(ModalScreen[bool]):
    """Asks a yes-or-no question. Cancel has the focus, so pressing Enter confirms nothing."""

    AUTO_FOCUS = "#no"
    BINDINGS = [  # noqa: RUF012
        Binding("y", "dismiss(True)"),
        Binding("n,escape,q", "dismiss(False)"),
        Binding("left,right", "app.focus_next"),
    ]

    def __init__(self, verb: str, target: str, consequence: str) -> None:
        super().__init__()
        self._verb = verb
        self._text = Text.assemble((printable(f"{verb} {target}?"), "bold"), f"\n{consequence}")

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(self._text)
            with Horizontal():
                yield Button(f"y  {self._verb}", "error", id="yes", compact=True)
                yield Button("n  Cancel", id="no", compact=True)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss(event.button.id == "yes")


class Help(ModalScreen[None]):
    BINDINGS = [Binding("escape,q,question_mark", "dismiss")]  # noqa: RUF012

    def __init__(self, keys: Mapping[str, Iterable[str]]) -> None:
        """`keys` maps the description of each action to the keys that trigger it."""
        super().__init__()
        rows = [f"  {' '.join(names):<24} {does}" for does, names in keys.items()]
        title = "Keys (scroll down for filters and the map)"
        self._text = Text("\n".join([title, *rows, "", FILTERS]))
        self._text.highlight_regex(r"(?m)^\S.*", "bold")

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog wide"):
            yield Static(self._text)
