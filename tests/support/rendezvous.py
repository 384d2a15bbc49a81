"""A multi-node job: rank 0 listens where the variables say, and the others call in."""

import os
import socket
import time

address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
rank, nodes = int(os.environ["NODE_RANK"]), int(os.environ["PET_NNODES"])
if rank == 0:
    with socket.create_server(
        ("" if address[0] == "127.0.0.1" else address[0], address[1])
    ) as server:
        ranks = sorted(int(server.accept()[0].recv(9)) for _ in range(nodes - 1))
    print(f"ranks {ranks} met at {address[0]}:{address[1]}")
else:
    while (connection := socket.socket()).connect_ex(address):
        time.sleep(0.02)
    connection.send(b"%d" % rank)
