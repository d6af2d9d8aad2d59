"""Asking the hub for something, with time-outs and retries, and saying why it did not give it."""

import json
import time
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from ignite_lm import console
from ignite_lm.errors import InputError, first_line

_TO_CONNECT, _TO_ANSWER = 5, 15  # seconds
_RETRIES, _FIRST_WAIT = 4, 1.0  # the wait doubles, unless the hub says how long it must be
_BUSY = (429, 500, 502, 503, 504)


class HubUnavailable(InputError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: BaseException | None) -> int | None:
    """Of the hub's answer, if it gave one. A failed download has it in its cause."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or (error and status_of(error.__cause__)) or None


def trouble(error: Exception) -> tuple[str, str]:
    """What the hub did, and the remedy."""
    status = status_of(error)
    if status in (401, 403):
        return (
            f"it refuses access (HTTP {status})",
            "Check the name, `hf auth login` and the data set's terms",
        )
    if status == 404:
        return "it has no such data set, revision or file (HTTP 404)", "Check the name"
    if status == 429:
        return "it has had too many requests (HTTP 429)", "Wait some minutes, or use `hf auth login`"
    if status:
        return f"it answers with an error (HTTP {status})", "Try again later"
    if isinstance(error, json.JSONDecodeError):
        return "something else answers in its place", "Check the network's proxy or login page"
    return f"it cannot be reached ({first_line(error)})", "Check the network"


def unavailable(name: str, error: Exception) -> HubUnavailable:
    cause, remedy = trouble(error)
    return HubUnavailable(
        f"The hub does not give the data set {name}: {cause}. {remedy}, or give local files to --data.",
        status_of(error),
    )


def _say_busy(status: int | None, how_long: str = "") -> None:
    console.status(f"The hub is busy (HTTP {status}). Waiting{how_long}, to ask again.")


def get(url: str, stalls: int = 0) -> Any:
    """HfApi would wait for a listing for ever, and give up at the first 429. `stalls` are the retries."""
    timeout = (_TO_CONNECT, _TO_ANSWER, _TO_ANSWER, _TO_ANSWER)
    options: dict[str, Any] = {
        "headers": build_hf_headers(),
        "timeout": timeout,
        "base_wait_time": _FIRST_WAIT,
    }
    response = http_backoff("GET", url, max_retries=stalls, retry_on_status_codes=(), **options)
    if response.status_code in _BUSY:
        asked = response.headers.get("Retry-After", "")
        _say_busy(response.status_code, f" for the {asked} seconds that it asks for" * asked.isdecimal())
        response = http_backoff("GET", url, max_retries=_RETRIES, retry_on_status_codes=_BUSY, **options)
    hf_raise_for_status(response)
    return response


def cached(name: str, commit: str, file: str) -> Path | None:
    found = huggingface_hub.try_to_load_from_cache(name, file, revision=commit, repo_type="dataset")
    return Path(found) if isinstance(found, str) else None


def download(name: str, commit: str, file: str, tried: int = 0) -> Path:
    try:
        return cached(name, commit, file) or Path(
            huggingface_hub.hf_hub_download(name, file, repo_type="dataset", revision=commit)
        )
    except Exception as error:  # the client lets its transport's errors through
        if status_of(error) not in _BUSY or tried == _RETRIES:
            raise unavailable(name, error) from None
        _say_busy(status_of(error))
    time.sleep(_FIRST_WAIT * 2**tried)
    return download(name, commit, file, tried + 1)
