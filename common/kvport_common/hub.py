"""Downloads from the Hugging Face hub, one needed file at a time."""

import re
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from kvport_common.errors import explained

CHECK_THE_NAME = "Check the name and the network; a private or gated model needs `hf auth login`."
_COMMIT = "[0-9a-f]{40}"


def is_hub_name(name: str) -> bool:
    """Return whether `name` has the form owner/name. A missing path in a folder that exists is a typo, not a name."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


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

    def download(self, filename: str) -> Path | None:
        """Download a file, or return None if the repository has none of that name. A failure of the hub is an error."""
        from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download

        if re.fullmatch(_COMMIT, self.revision or "") and self._cached(filename) is _CACHED_NO_EXIST:
            return None  # A commit never changes. With no network, asking again would wait for the client's retries.
        what = f"{self.name} is no file or folder, and its {filename} cannot be downloaded from the hub"
        with explained(what, f"{CHECK_THE_NAME} HF_HUB_OFFLINE=1 uses the cached files alone."):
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

    def _counts_as_absent(self, filename: str, status: int | None) -> bool:
        """Whether to go on without a file that is not cached, when the hub gave an error's `status` or no answer.

        A model whose weights are cached was downloaded before, so with no network it is used as it is. A failing hub
        does not hold it up for a dispensable file either.
        """
        from huggingface_hub import _CACHED_NO_EXIST, constants

        if constants.HF_HUB_OFFLINE or self._cached(filename) is _CACHED_NO_EXIST:
            return True
        return self.was_downloaded_before() and (status is None or self.is_dispensable(filename))

    def _cached(self, filename: str) -> object:
        """Return the file's path in the cache, the client's mark for a file that the hub does not have, or None."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(
            self.name, Path(self.subfolder or "", filename).as_posix(), revision=self.revision
        )
