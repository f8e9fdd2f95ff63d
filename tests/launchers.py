"""Starting a command under torchrun."""

import os
import socket
import subprocess
import sys
from pathlib import Path

TORCHRUN_SCRIPT = Path(__file__).parents[1] / "examples/torchrun.sh"


def start_two_nodes(*arguments):
    """Start examples/torchrun.sh as two nodes on the loopback interface, and return their processes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port),
        "NODES": "2",
        "DEVICES": "1",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    command = [TORCHRUN_SCRIPT, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return [subprocess.Popen(command, env=environment | {"NODE_RANK": node_rank}, **options) for node_rank in "01"]
