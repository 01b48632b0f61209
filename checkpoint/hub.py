"""Listing and downloading a model's files on the Hugging Face hub.

Its library is slow to import, and a model in a folder does without it.
"""

import glob
import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from .config import CheckpointError
from .store import memo, memo_bytes

log = logging.getLogger(__name__)

_SECONDS = 10  # For the hub to answer, as its library allows for a file's header.
_SMALL_FILES = "config.json", ".gitattributes"  # A repository of GGUFs may have only the second.


def download_metadata(
    name: str, revision: str | None, files: list[str], essential: list[str]
) -> Path:
    """The commit's folder. With no hub, an earlier download of the `essential` files will do."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    download = partial(snapshot_download, name, revision=revision)
    with _errors(name, "is not a folder, and the hub did not give it"), disable_progress_bars():
        try:
            if revision:  # Or the library misses the hub only in a download, which it retries.
                list_files(name, revision)
            file, commit = (None, revision) if revision else _latest_commit(name)
            folder = Path(download(revision=commit, allow_patterns=files))
            if file:  # Only now is the cache's `main` moved, which offline starts follow.
                hf_hub_download(name, file)
            folder.mkdir(parents=True, exist_ok=True)  # Offline, the library needs it, even empty.
            return folder
        except Exception as error:  # As in `_errors`.
            log.debug("Looking for an earlier download of %s: %s", name, error)
            with suppress(LocalEntryNotFoundError):
                return Path(download(allow_patterns=files, local_files_only=True))
            with suppress(LocalEntryNotFoundError):
                folder = download(allow_patterns=essential, local_files_only=True)
                log.warning("With no hub, %s is used without some of its tokenizer's files.", name)
                return Path(folder)
            raise


def list_files(name: str, revision: str) -> list[str]:
    if isinstance(listing := _listing(name, revision), str):
        raise CheckpointError(listing)
    return listing


def download_weights(name: str, revision: str, files: list[str]) -> None:
    from huggingface_hub import snapshot_download

    with _errors(name, "has weights yet to download, and the hub did not give them"):
        snapshot_download(name, revision=revision, allow_patterns=[*map(glob.escape, files)])


def read_range(name: str, revision: str, file: str, start: int, count: int) -> tuple[bytes, int]:
    """Up to `count` bytes of a file that is not downloaded, and its size. The hub is asked once."""

    def ask() -> bytes:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # pyright: ignore

        wanted = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        url, headers = hf_hub_url(name, file, revision=revision), build_hf_headers() | wanted
        get = partial(get_session().stream, "GET", follow_redirects=True, timeout=_SECONDS)
        failure = f"has {file} yet to download, and the hub did not give it"
        with _errors(name, failure), get(url, headers=headers) as reply:
            hf_raise_for_status(reply)
            # A mirror may send the whole file, whatever it is asked.
            _, is_part, size = reply.headers.get("Content-Range", "").rpartition("/")
            data, at = bytearray(), start if is_part else 0
            for chunk in reply.iter_bytes():
                data += chunk[max(0, start - at) :]
                at += len(chunk)
                if len(data) >= count:
                    break
            return b"%d %b" % (int(size or reply.headers["Content-Length"]), data[:count])

    key = hashlib.sha256(repr((name, revision, file, start, count)).encode()).hexdigest()[:32]
    size, _, data = memo_bytes(f"{key}.range-v1", ask).partition(b" ")
    return data, int(size)


def _latest_commit(name: str) -> tuple[str | None, str | None]:
    """A small file of the model, if it has one, and the commit that the hub serves that from.

    transformers finds the commit in this way, so both use one download. A mirror may list the
    branch at another commit, which it cannot serve.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, model_info
    from huggingface_hub.errors import OfflineModeIsEnabled

    with suppress(OfflineModeIsEnabled):  # A download then names what the cache lacks.
        listed = model_info(name, revision="main", timeout=_SECONDS).siblings or []
        for file in _SMALL_FILES:
            if any(each.rfilename == file for each in listed):
                found = get_hf_file_metadata(hf_hub_url(name, file), timeout=_SECONDS)
                return file, found.commit_hash
    return None, None


@cache
def _listing(name: str, revision: str) -> list[str] | str:
    """A commit never changes, so its list is stored. A failure stands for the life of the process,
    which then waits for a dead hub once, and never sees two lists of one model's files."""

    def ask() -> str:
        from huggingface_hub import model_info  # `list_repo_files` retries for half a minute.

        with _errors(name, "has files yet to download, and the hub did not list them"):
            if not (files := model_info(name, revision=revision, timeout=_SECONDS).siblings):
                raise ValueError("its list was empty")
        return json.dumps([each.rfilename for each in files])

    key = hashlib.sha256(f"{name}@{revision}".encode()).hexdigest()[:32]
    try:
        return json.loads(memo(f"{key}.files-v1", ask))
    except CheckpointError as error:
        return str(error)  # The error itself would keep its callers' variables alive.


@contextmanager
def _errors(name: str, failure: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except CheckpointError:
        raise
    except GatedRepoError:
        raise CheckpointError(
            f"{name} is gated; accept its terms on huggingface.co, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from None
    except Exception as error:  # The hub's, its HTTP client's, or the disk's.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0]
        raise CheckpointError(
            f"{name} {failure} ({cause}); check the name and the network"
        ) from None
