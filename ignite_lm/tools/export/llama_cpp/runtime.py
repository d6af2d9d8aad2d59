"""llama.cpp's own programs, run on an export."""

import contextlib
import http.client
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ignite_lm.errors import RunError

PROGRAMS = ("llama-server", "llama-perplexity")
# On the CPU, and with a cache that rounds nothing, so that what differs is the file.
_EXACT = [
    "--device",
    "none",
    "--flash-attn",
    "off",
    "--cache-type-k",
    "f32",
    "--cache-type-v",
    "f32",
    "--offline",
]
_HOST, _PATIENCE = "127.0.0.1", 600  # seconds
_TRIES = 8


def is_installed() -> bool:
    return all(map(shutil.which, PROGRAMS))


def _environment() -> dict[str, str]:
    """Without the user's own settings for a server."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}


def _failure(program: str, log: str) -> RunError:
    lines = [line.strip() for line in log.splitlines() if line.strip()] or ["it said nothing"]
    cause = next((line for line in lines if re.search(r"\berror\b|\bfailed\b", line, re.I)), lines[-1])
    return RunError(
        f"{program} failed on the export: {cause[:300]}. It was not kept. A newer llama.cpp may run it."
    )


class Server:
    def __init__(self, port: int, key: str) -> None:
        self.port, self._key = port, key

    def _ask(self, method: str, path: str, body: Any = None) -> tuple[int, Any]:
        # Not urllib, which would send it to a proxy.
        with contextlib.closing(
            http.client.HTTPConnection(_HOST, self.port, timeout=_PATIENCE)
        ) as connection:
            connection.request(
                method, path, body and json.dumps(body), {"Authorization": f"Bearer {self._key}"}
            )
            response = connection.getresponse()
            return response.status, json.loads(response.read().decode(errors="replace"))

    def is_ready(self) -> bool:
        try:
            return self._ask("GET", "/health")[0] == 200
        except (OSError, ValueError, http.client.HTTPException):
            return False

    def post(self, path: str, **body: Any) -> Any:
        try:
            status, answer = self._ask("POST", path, body)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise _failure(PROGRAMS[0], repr(error)) from None
        if status != 200:
            raise _failure(PROGRAMS[0], json.dumps(answer))
        return answer

    def tokens(self, text: str, special: bool = True) -> list[int]:
        """With `special`, the text of a special token counts as that token."""
        return self.post("/tokenize", content=text, add_special=True, parse_special=special)["tokens"]


@contextlib.contextmanager
def serving(model: Path, length: int, *options: str) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        server = Server(probe.getsockname()[1], key := secrets.token_hex())
    command = [
        PROGRAMS[0],
        "--model",
        str(model),
        "--host",
        _HOST,
        "--port",
        str(server.port),
        "--parallel",
        "1",
    ]
    command += ["--ctx-size", str(length), "--no-warmup", *_EXACT, *options]
    environment = _environment() | {"LLAMA_API_KEY": key}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        ) as process,
    ):
        try:
            deadline = time.monotonic() + _PATIENCE
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise _failure(PROGRAMS[0], log.read().decode(errors="replace"))
                time.sleep(0.05)
            yield server
        finally:
            process.kill()


def perplexity(model: Path, text: str, length: int, chunks: int) -> float:
    """Of the second half of each chunk of `length` tokens."""
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "text")).write_bytes(text.encode() + b"\n")  # it drops the last line end
        command = [
            PROGRAMS[1],
            "--model",
            str(model),
            "--file",
            str(file),
            "--no-escape",
            "--no-warmup",
            *_EXACT,
        ]
        command += ["--ctx-size", str(length), "--batch-size", str(length), "--chunks", str(chunks)]
        for _ in range(_TRIES):  # it logs from a thread, and now and then exits before its last lines are out
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", env=_environment(), check=False
            )
            if match := re.search(r"Final estimate: PPL = ([\d.]+) ", said := done.stdout + done.stderr):
                return float(match[1])
            if done.returncode:
                break
    raise _failure(PROGRAMS[1], said)
