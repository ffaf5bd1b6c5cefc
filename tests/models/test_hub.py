"""Downloads, with the real client against a hub on the loopback interface."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from kvport_common.errors import KvportError
from kvport_models.checkpoints.hub import Repository

FIRST, SECOND = "a" * 40, "b" * 40
INDEX = b'{"weight_map": {"a": "model-00001-of-00002.safetensors"}}'


class Hub(BaseHTTPRequestHandler):
    """`main` moves to another commit after the first download. A number is a status, and None is no answer."""

    def do_HEAD(self):
        *_, revision, name = self.path.split("/")
        commit = self.server.main if revision == "main" else revision
        body = self.server.files.get(name, 404)
        if body is None:
            return
        status, self.body = (body, b"") if isinstance(body, int) else (200, body)
        self.send_response(status)
        self.send_header("Content-Length", str(len(self.body)))
        self.send_header("ETag", hashlib.sha1(self.body).hexdigest())
        if status == 200 or (status == 404 and not self.server.is_mirror):
            self.send_header("X-Repo-Commit", commit)
        if status == 404 and not self.server.is_mirror:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)
        self.server.main = SECOND

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main, server.is_mirror = FIRST, False
        server.files = {"config.json": b"{}", "model.safetensors": b"weights"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        real = huggingface_hub.hf_hub_download
        place = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args, **more: real(*args, **place, **more))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between its retries.
        yield server
        server.shutdown()


@pytest.mark.parametrize("is_mirror", [False, True])
def test_all_files_come_from_one_commit(hub, is_mirror):
    hub.is_mirror, repository = is_mirror, Repository("owner/model")
    assert repository.download_weights().parent.name == FIRST
    assert repository.keywords == {"revision": FIRST}


@pytest.mark.parametrize("status", [429, 503])
def test_a_failure_is_not_a_missing_file(hub, status):
    hub.files["generation_config.json"] = status
    with pytest.raises(KvportError, match=r"generation_config\.json cannot be downloaded"):
        Repository("owner/model").download_config()


def test_a_cached_model_loads_while_the_hub_is_down(hub):
    path = Repository("owner/model").download_weights()
    hub.files = dict.fromkeys([*hub.files, "generation_config.json", "modules.json"], 503)
    assert Repository("owner/model").download_weights() == path


@pytest.mark.parametrize(("is_mirror", "failure"), [(False, None), (False, 503), (True, None)])
def test_a_model_that_was_cached_without_modules_json(hub, is_mirror, failure):
    """A mirror's 404 also leaves no record in the cache that there is no generation config."""
    hub.is_mirror, earlier = is_mirror, Repository("owner/model")
    *_, path = map(earlier.download, ["config.json", "generation_config.json", "model.safetensors"])
    hub.files = dict.fromkeys([*hub.files, "generation_config.json", "modules.json"], failure)
    assert Repository("owner/model").download_weights() == path


def test_no_answer_is_not_a_missing_file_in_a_first_download(hub):
    hub.files["generation_config.json"] = None
    with pytest.raises(KvportError, match=r"generation_config\.json cannot be downloaded"):
        Repository("owner/model").download_config()


def test_a_missing_shard_is_named(hub):
    hub.files = {"config.json": b"{}", "model.safetensors.index.json": INDEX}
    with pytest.raises(KvportError, match="lacks model-00001-of-00002"):
        Repository("owner/model").download_weights()
