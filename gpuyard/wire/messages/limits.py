"""The limits that both ends of a connection rely on."""

from typing import Annotated

from msgspec import Meta

LONG_POLL_S = 10.0
CHUNK_BYTES = 512 << 10
PAGE_ROWS = 1000
MAX_REASON = 2000
Reason = Annotated[str, Meta(max_length=MAX_REASON)]
Wait = Annotated[float, Meta(ge=0, le=LONG_POLL_S)]
After = Annotated[str, Meta(max_length=400)] | None
"""Where a page starts: "" for the first, and then the `next` of the page before.

None asks for every row in one reply, as clients of release 0.1.0 do.
"""
