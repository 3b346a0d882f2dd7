"""Gives `pdb` the user's input on any instance, and lets one instance at a time have the prompt."""

from __future__ import annotations

import os
import socket
import sys
from typing import Any

_NO_INPUT = "podrun: the debugger has no input; run the job in a terminal, and without --detach\n"


class _Input:
    """Reads lines through the agent, as crates/agent/src/debugger.rs describes."""

    def __init__(self) -> None:
        self.stream: socket.socket | None = None
        self._unread, self._has_had_input = b"", False

    def readline(self) -> str:
        while self.stream and b"\n" not in self._unread:
            self.stream.sendall(b"?")
            if not (chunk := self.stream.recv(1 << 16)):
                sys.stderr.write("" if self._has_had_input else _NO_INPUT)
                break
            self._unread, self._has_had_input = self._unread + chunk, True
        line, end, self._unread = self._unread.partition(b"\n")
        return (line + end).decode(errors="replace")


def share_terminal(pdb: Any) -> None:
    instance, interaction, lines = os.environ["PODRUN_INSTANCE"], pdb.Pdb.interaction, _Input()

    def in_turn(self: Any, *arguments: Any) -> Any:
        # A debugger with streams of its own, such as a remote one, is left alone.
        if lines.stream or not (self.stdin is lines or self.use_rawinput):
            return interaction(self, *arguments)
        # Instance 0 has podrun's stdin itself, and with it the terminal's line editing.
        if instance != "0":
            self.stdin, self.use_rawinput = lines, False
        try:
            with socket.socket(socket.AF_UNIX) as lines.stream:
                lines.stream.connect("\0" + os.environ["PODRUN_DEBUGGER"])
                lines.stream.sendall(f"{instance}\n".encode())
                lines.stream.recv(1)
                return interaction(self, *arguments)
        finally:
            lines.stream = None

    pdb.Pdb.interaction = in_turn
