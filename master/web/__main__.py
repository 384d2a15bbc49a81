"""Runs the HTTP process. The master starts it, and passes a `WebConfig` on its stdin."""

import logging
import os
import socket
import sys
import threading

import uvicorn

from gpuyard.model.json import from_json

from .launcher import WebConfig
from .routes import build


def _exit_with_master() -> None:
    sys.stdin.buffer.read()
    os._exit(0)  # at once, so that the next master finds the port free


def main() -> None:
    config = from_json(sys.stdin.buffer.readline(), WebConfig)
    threading.Thread(target=_exit_with_master, daemon=True).start()
    logging.basicConfig(format="%(asctime)s http %(levelname)s %(message)s", datefmt="%F %T")
    server = uvicorn.Config(
        build(config),
        log_config=None,
        log_level="error",
        server_header=False,
        lifespan="off",
        ws="none",
        ssl_certfile=os.fsdecode(config.certificate) if config.certificate else None,
        ssl_keyfile=os.fsdecode(config.key) if config.key else None,
    )
    uvicorn.Server(server).run([socket.socket(fileno=each) for each in config.sockets])


main()
