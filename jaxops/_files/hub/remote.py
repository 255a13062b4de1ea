"""The requests to the hub, and what their failures mean."""

import contextlib
import http.client
import inspect
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors, utils

_CURES = {
    401: "run `hf auth login` for a new token, and check HF_TOKEN",
    403: "the token lacks the right to read it, or a proxy forbids it",
    404: "the repo lacks a file that the model needs",
    429: "wait a few minutes, or run `hf auth login` for a higher limit",
}


class _Bar(utils.tqdm):
    """Shows only on a terminal, and leaves nothing on it."""

    def __init__(self, *arguments: Any, desc: str = "", **settings: Any) -> None:
        name = desc.rpartition("/")[2]  # The library may give the end of a URL.
        super().__init__(*arguments, **{"disable": None, **settings, "desc": name, "leave": False})


# Before version 1.1, the library draws only its own bars.
_TAKES_BAR = "tqdm_class" in inspect.signature(huggingface_hub.hf_hub_download).parameters
_DOWNLOAD_SETTINGS: dict[str, Any] = {"tqdm_class": _Bar} if _TAKES_BAR else {}


class Commit(NamedTuple):
    """All of a model's files come from one, whatever is pushed meanwhile."""

    repo: str
    sha: str
    names: frozenset[str]

    def fetch(self, name: str) -> Path:
        """A cached file needs no request."""
        try:
            path = huggingface_hub.hf_hub_download(
                self.repo, name, revision=self.sha, **_DOWNLOAD_SETTINGS
            )
        except Exception as error:  # Which one depends on the HTTP client of the library's version.
            kind = FileNotFoundError if _refusal(error) else ConnectionError
            raise kind(f"the download of {self.repo} failed at {name}: {_reason(error)}") from error
        return Path(path)


def latest(repo: str, revision: str, seconds: float) -> Commit:
    answer: Future[Commit] = Future()

    def ask() -> None:
        try:
            pinned = None if revision == "main" else revision
            timeout = seconds + 10  # Ends the thread.
            info = huggingface_hub.model_info(repo, revision=pinned, timeout=timeout)
            names = frozenset(file.rfilename for file in info.siblings or [])
            answer.set_result(Commit(repo, str(info.sha), names))
        except Exception as error:
            answer.set_exception(error)

    # The client's timeout covers neither the look-up of a name nor an answer that trickles.
    asking = threading.Thread(target=ask, daemon=True)
    with _without_notices():
        asking.start()
        asking.join(seconds)
    error = answer.exception() if answer.done() else TimeoutError(f"no answer in {seconds} s")
    if error is None:
        return answer.result()
    if isinstance(error, errors.RevisionNotFoundError):
        raise FileNotFoundError(f"{repo} has no revision {revision!r:.80}") from error
    if type(error) is errors.RepositoryNotFoundError:
        raise FileNotFoundError(
            f"{repo} is neither a folder nor a model on the hub, which answered {_answer(error)}; "
            "check the name, or run `hf auth login` if it is private"
        ) from error
    raise FileNotFoundError(
        f"no such model of {repo} is in the cache, and it could not be fetched from the hub: "
        f"{_reason(error)}"
    ) from error


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    """The library prints the hub's advice, such as to log in, even if nothing is downloaded."""
    logger = utils.logging.get_logger()
    level = logger.level
    logger.setLevel(utils.logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _refusal(error: BaseException) -> Any:
    """The error that holds the hub's own answer, if any. After retries it is the HTTP client's."""
    causes = error, error.__cause__
    return next((x for x in causes if getattr(x, "response", None) is not None), None)


def _reason(error: BaseException) -> str:
    refusal = _refusal(error)
    if refusal is None:
        # This error says only that something went wrong.
        is_vague = isinstance(error, errors.LocalEntryNotFoundError)
        return _one_line(error.__cause__ or error if is_vague else error)
    if isinstance(refusal, errors.GatedRepoError):
        return "it is gated; ask for access on its hub page, then run `hf auth login`"
    cure = _CURES.get(refusal.response.status_code, "try again later")
    return f"the hub answered {_answer(refusal)}; {cure}"


def _answer(refusal: Any) -> str:
    status = refusal.response.status_code
    words = getattr(refusal, "server_message", None) or http.client.responses.get(status, "unknown")
    return f"{status} ({_one_line(words)})"


def _one_line(cause: object) -> str:
    printable = "".join(x if x.isprintable() else " " for x in str(cause)[:300])
    return " ".join(printable.split()) or type(cause).__name__
