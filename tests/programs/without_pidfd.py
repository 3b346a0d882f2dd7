"""Usage: without_pidfd.py ERRNO PROGRAM...  Runs it as an old kernel or seccomp profile would."""

import ctypes
import errno
import os
import struct
import sys

PIDFD_SEND_SIGNAL, PIDFD_OPEN = 424, 434
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x00050000
SET_NO_NEW_PRIVS, SET_SECCOMP, MODE_FILTER = 38, 22, 2

rules = [
    (LOAD, 0, 0, 0),
    (JUMP_IF_EQUAL, 2, 0, PIDFD_SEND_SIGNAL),
    (JUMP_IF_EQUAL, 1, 0, PIDFD_OPEN),
    (RETURN, 0, 0, ALLOW),
    (RETURN, 0, 0, FAIL | getattr(errno, sys.argv[1])),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0)) == 0
program = struct.pack("HP", len(rules), ctypes.addressof(code))
assert prctl(SET_SECCOMP, word(MODE_FILTER), program) == 0
os.execvp(sys.argv[2], sys.argv[2:])
