"""Helpers for tests that run a fake Unity build."""

import json
import os
import socket
import sys
from pathlib import Path

FAKE_PLAYER = Path(__file__).with_name("fake_player.py")


def find_free_port():
    """Return the first of four free ports, below the ephemeral range and at an offset for each test process."""
    for first_port in range(20_000 + os.getpid() % 500 * 20, 32_000, 4):
        try:
            for port in range(first_port, first_port + 4):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first_port


def create_build(name="game", program=f'"{FAKE_PLAYER}"'):
    """Write an executable script that runs Python with the arguments `program`, and return its path."""
    path = Path(name).absolute()
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" {program} "$@"\n')
    path.chmod(0o755)
    return path


def read_player_log(index=0, run="results/ppo"):
    return [json.loads(line) for line in Path(run, "run_logs", f"Player-{index}.log").read_text().splitlines()]


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
