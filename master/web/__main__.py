import logging
import os
import socket
import sys
import threading

import msgspec
import uvicorn

from .launcher import Brief
from .routes import build


def _exit_with_master() -> None:
    sys.stdin.buffer.read()
    os._exit(0)  # at once, so that the next master finds the port free


def main() -> None:
    brief = msgspec.json.decode(sys.stdin.buffer.readline(), type=Brief)
    threading.Thread(target=_exit_with_master, daemon=True).start()
    logging.basicConfig(format="%(asctime)s http %(levelname)s %(message)s", datefmt="%F %T")
    config = uvicorn.Config(
        build(brief),
        log_config=None,
        log_level="error",
        server_header=False,
        lifespan="off",
        ws="none",
        ssl_certfile=os.fsdecode(brief.certificate) if brief.certificate else None,
        ssl_keyfile=os.fsdecode(brief.key) if brief.key else None,
    )
    uvicorn.Server(config).run([socket.socket(fileno=each) for each in brief.sockets])


main()
