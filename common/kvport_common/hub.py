"""Downloads from the Hugging Face hub, one needed file at a time."""

import re
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from kvport_common.errors import KvportError, explained

CHECK_THE_NAME = "Check the name and the network; a private or gated model needs `hf auth login`."
REPOSITORY_NAME = r"\w[\w.-]*/\w[\w.-]*"
_COMMIT = "[0-9a-f]{40}"
_PEEK_SECONDS = 10
_TRY_OFFLINE = "HF_HUB_OFFLINE=1 uses the cached files alone."


def is_hub_name(name: str) -> bool:
    """Return whether `name` has the form owner/name. A missing path in a folder that exists is a typo, not a name."""
    return bool(re.fullmatch(REPOSITORY_NAME, name)) and not Path(name).parent.exists()


def refuse_url(source: str) -> None:
    """Refuse a URL where a path or a hub name belongs. For a page of the hub, the message gives the name."""
    if not re.match(r"(?i)[a-z][a-z0-9+.-]+://", source):
        return
    page = re.match(rf"(?i)(?:https?://(?:www\.)?(?:huggingface|hf)\.co/|hf://)({REPOSITORY_NAME})", source)
    way_out = f"Give the repository's name: {page[1]}" if page else "Download the file, and give its path."
    raise KvportError(f"{source} is a URL, and kvport takes a path or a hub name. {way_out}")


def is_offline() -> bool:
    """Return whether HF_HUB_OFFLINE forbids asking the hub."""
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def not_cached(what: str) -> KvportError:
    """Return the error for something that offline mode cannot supply. The hub may well have it."""
    return KvportError(f"{what} is not on this machine, and HF_HUB_OFFLINE forbids downloading it.")


@dataclass
class HubRepository:
    """A repository on the hub. It tells a file that the repository lacks from a failure of the hub."""

    name: str
    revision: str | None = None
    """The first download replaces a branch or a tag with its commit, so that all files come from that one."""
    subfolder: str | None = None

    def is_cached(self, filename: str) -> bool:
        """Return whether the file is in the local cache."""
        return isinstance(self._cached(filename), str)

    def was_downloaded_before(self) -> bool:
        """Return whether the cache holds a usable model, so that a hub that cannot be reached is no error."""
        return False

    def is_dispensable(self, filename: str) -> bool:
        """Return whether a cached model goes on without this file when the hub answers with an error."""
        return False

    def list_files(self, suffix: str) -> list[str]:
        """List the files whose names end in `suffix`. If the hub cannot be asked, list the cached ones, or raise."""
        from huggingface_hub import constants, model_info

        if is_offline():
            return self._cached_files(suffix)
        try:
            what = f"{self.name} is no file or folder, and the hub does not list its files"
            with explained(what, f"{CHECK_THE_NAME} {_TRY_OFFLINE}"):
                found = model_info(self.name, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except KvportError:
            if cached := self._cached_files(suffix):
                return cached
            raise
        return sorted(file.rfilename for file in found.siblings or () if file.rfilename.endswith(suffix))

    def download(self, filename: str) -> Path | None:
        """Download a file, or return None if the repository has none of that name. A failure of the hub is an error."""
        from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download

        if is_offline() and not self._cached_files(""):
            raise not_cached(self.name)
        if re.fullmatch(_COMMIT, self.revision or "") and self._cached(filename) is _CACHED_NO_EXIST:
            return None  # A commit never changes. With no network, asking again would wait for the client's retries.
        what = f"{self.name} is no file or folder, and its {filename} cannot be downloaded from the hub"
        with explained(what, f"{CHECK_THE_NAME} {_TRY_OFFLINE}"):
            try:
                path = Path(hf_hub_download(self.name, filename, revision=self.revision, subfolder=self.subfolder))
            except errors.LocalEntryNotFoundError as error:  # A timeout, a 429, a 5xx, or a mirror's plain 404.
                status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
                if status != HTTPStatus.NOT_FOUND and not self._counts_as_absent(filename, status):
                    raise
                return None
            except errors.EntryNotFoundError:
                return None
        if commit := re.search(f"/snapshots/({_COMMIT})/", path.as_posix()):
            self.revision = commit[1]
        return path

    def peek_at_end(self, filename: str, count: int) -> bytes | None:
        """Read a file's last bytes without downloading it, or return None if the hub does not serve them.

        It reports no failure: a download then shows what is wrong.
        """
        from urllib.request import Request, urlopen

        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if is_offline():
            return None
        with suppress(Exception):  # The client's errors differ from one release to the next.
            url = hf_hub_url(self.name, filename, revision=self.revision, subfolder=self.subfolder)
            file = get_hf_file_metadata(url, timeout=_PEEK_SECONDS)
            request = Request(file.location, headers={"Range": f"bytes={max((file.size or 0) - count, 0)}-"})
            with urlopen(request, timeout=_PEEK_SECONDS) as response:
                if response.status == HTTPStatus.PARTIAL_CONTENT and len(end := response.read(count + 1)) == count:
                    return end
        return None

    def _counts_as_absent(self, filename: str, status: int | None) -> bool:
        """Decide whether to go on without an uncached file, when the hub gave an error's `status` or no answer.

        A model whose weights are cached was downloaded before, so with no network it is used as it is. A failing hub
        does not hold it up for a dispensable file either.
        """
        from huggingface_hub import _CACHED_NO_EXIST

        if is_offline() or self._cached(filename) is _CACHED_NO_EXIST:
            return True
        return self.was_downloaded_before() and (status is None or self.is_dispensable(filename))

    def _cached_files(self, suffix: str) -> list[str]:
        from huggingface_hub import constants

        folder = Path(constants.HF_HUB_CACHE, "models--" + self.name.replace("/", "--"))
        revision = self.revision or "main"
        reference = folder / "refs" / revision
        snapshot = folder / "snapshots" / (reference.read_text("ascii").strip() if reference.is_file() else revision)
        return sorted(file.relative_to(snapshot).as_posix() for file in snapshot.rglob(f"*{suffix}") if file.is_file())

    def _cached(self, filename: str) -> object:
        """Return the file's path in the cache, the client's mark for a file that the hub does not have, or None."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(
            self.name, Path(self.subfolder or "", filename).as_posix(), revision=self.revision
        )
