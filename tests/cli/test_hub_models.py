"""Running an exported file from the hub, with the real client against a hub on the loopback interface."""

import hashlib
import json
import re
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

import kvport

DATA = Path(__file__).parents[1] / "data"
FLOAT, INT8 = (DATA / "formats" / name for name in ("version-1.onnx", "version-1-int8.onnx"))
GREEDY = ("--prompt", "3 ", "--temperature", 0, "--max-new-tokens", 8)


class Hub(BaseHTTPRequestHandler):
    """Serves owner/model. A file is bytes, or the status that asking for it gives."""

    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path)
        self.server.asked.append(path)
        listing = re.fullmatch(r"/api/models/owner/model(?:/revision/(\w+))?()", path)
        found = listing or re.fullmatch(r"/owner/model/resolve/(\w+)/(.+)", path)
        commits = {name: hashlib.sha1(name.encode()).hexdigest() for name in self.server.branches}
        asked = found and (found[1] or "main")
        branch = next((name for name, commit in commits.items() if asked in (name, commit)), None)
        if self.server.failure or branch is None:
            return self.answer(
                self.server.failure or 404, {} if self.server.failure else {"X-Error-Code": "RepoNotFound"}
            )
        files, headers = self.server.branches[branch], {"X-Repo-Commit": commits[branch]}
        siblings = [{"rfilename": name} for name in files]
        body = json.dumps({"id": "owner/model", "siblings": siblings}).encode() if listing else files.get(found[2], 404)
        if isinstance(body, int):
            return self.answer(body, headers | {"X-Error-Code": "EntryNotFound"} if body == 404 else {})
        headers["ETag"] = hashlib.sha1(body).hexdigest()
        if self.server.serves_ranges and (start := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))):
            return self.answer(206, headers, body[int(start[1]) :])
        return self.answer(200, headers, body)

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def hub(cli, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {"README.md": b"", "tiny.onnx": FLOAT.read_bytes()}
        server.branches = {"main": server.files, "small": {"tiny.onnx": INT8.read_bytes()}}
        server.failure, server.asked, server.serves_ranges = None, [], True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        place = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **place))
        url_of, describe = huggingface_hub.hf_hub_url, huggingface_hub.get_hf_file_metadata
        monkeypatch.setattr(huggingface_hub, "hf_hub_url", partial(url_of, endpoint=place["endpoint"]))
        monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", partial(describe, token=False))
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(**place).model_info)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between its retries.
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_repository_gives_the_text_of_its_file(cli, command):
    assert cli.text(command, "owner/model", *GREEDY) == cli.text(command, FLOAT, *GREEDY)


@pytest.mark.parametrize(
    "command",
    [
        "check owner/model",
        "inspect owner/model:tiny.onnx",
        "edit owner/model new.onnx --default top_k=3",
        "batch owner/model in.jsonl out.jsonl --max-new-tokens 2",
        "run owner/model --draft owner/model@small --prompt 3 --max-new-tokens 2",
    ],
)
def test_other_commands_take_one(cli, hub, command):
    Path("in.jsonl").write_text('{"prompt": "3"}\n')
    cli.text(*command.split())
    assert "/owner/model/resolve/main/tiny.onnx" in hub.asked


def test_the_server_answers_under_the_hub_name(cli, monkeypatch):
    monkeypatch.setattr("uvicorn.Server.run", lambda self, sockets: None)
    monkeypatch.setattr("kvport.server.listener.stop_on_signals", lambda server: None)
    assert "Serving owner/model on" in cli.result("serve", "owner/model", "--port", 0).stderr


def test_one_of_several_files_must_be_named_and_only_it_is_downloaded(cli, hub):
    hub.files["small/int8.onnx"] = INT8.read_bytes()
    assert "owner/model:small/int8.onnx" in cli.error("run", "owner/model", *GREEDY)
    assert kvport.load("owner/model:small/int8.onnx").info.precision == "int8"
    assert not any("tiny.onnx" in path for path in hub.asked)


def test_a_revision():
    assert [kvport.load(name).info.precision for name in ("owner/model", "owner/model@small")] == ["fp32", "int8"]


def test_what_the_hub_lacks_is_named(cli, hub):
    assert "has no other.onnx" in cli.error("run", "owner/model:other.onnx", *GREEDY)
    assert "Check the name" in cli.error("run", "owner/other", *GREEDY)
    del hub.files["tiny.onnx"]
    assert "kvport export owner/model" in cli.error("run", "owner/model", *GREEDY)


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_another_tools_file_is_refused_and_downloaded_only_if_its_end_cannot_be_read(cli, hub, serves_ranges):
    hub.serves_ranges = serves_ranges
    assert kvport.load("owner/model@small").info.precision == "int8"
    hub.files["tiny.onnx"] = FLOAT.read_bytes()[:5000]
    assert "tiny.onnx in owner/model was not written by `kvport export`" in cli.error("run", "owner/model", *GREEDY)
    assert bool(huggingface_hub.try_to_load_from_cache("owner/model", "tiny.onnx")) != serves_ranges


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("name", ["owner/model", "owner/model:tiny.onnx"])
def test_a_failure_is_not_a_missing_file(cli, hub, name, status):
    hub.failure = status
    message = cli.error("run", name, *GREEDY)
    assert "the network" in message and "has no" not in message


def test_a_cached_model_runs_while_the_hub_is_down_and_offline(cli, hub, go_offline):
    text = cli.text("run", "owner/model", *GREEDY)
    hub.failure = 503
    assert cli.text("run", "owner/model", *GREEDY) == text
    go_offline()
    hub.asked.clear()
    assert cli.text("run", "owner/model", *GREEDY) == text
    for name in ("owner/model@small", "owner/model:other.onnx"):
        assert "HF_HUB_OFFLINE forbids" in cli.error("run", name, *GREEDY)
    assert not hub.asked


def test_offline_an_export_does_not_say_that_the_hub_lacks_the_model(cli, go_offline):
    go_offline()
    assert "HF_HUB_OFFLINE forbids" in cli.error("export", "owner/model", "model.onnx")


@pytest.mark.slow
def test_weights_beside_the_model_come_along(cli, hub, monkeypatch):
    from kvport_exporter import export
    from kvport_exporter.onnx import writer

    monkeypatch.setattr(writer, "PROTOBUF_LIMIT", 100_000)
    export(DATA / "checkpoints" / "nanogpt-char", "large.onnx")
    hub.files |= {"onnx/large.onnx": Path("large.onnx").read_bytes(), "onnx/large.onnx_data": 503}
    assert "large.onnx_data cannot be downloaded" in cli.error("run", "owner/model:onnx/large.onnx", *GREEDY)
    hub.files["onnx/large.onnx_data"] = Path("large.onnx_data").read_bytes()
    text = cli.text("run", "large.onnx", *GREEDY)
    assert cli.text("run", "owner/model:onnx/large.onnx", *GREEDY) == text
    cli.text("edit", "owner/model:onnx/large.onnx", "copy/large.onnx", "--bos-token-id", 1)
    assert cli.text("run", "copy/large.onnx", *GREEDY) == text


@pytest.mark.parametrize("name", ["modles/tiny.onnx", "out/ckpt.pt", "models/tiny", "./owner/model", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(cli, hub, name):
    Path("models").mkdir()
    assert "No such file" in cli.error("run", name, *GREEDY)
    assert not hub.asked


def test_a_local_file_comes_first_and_a_path_object_is_always_local(hub):
    with pytest.raises(kvport.ModelFileError, match="No such file"):
        kvport.load(Path("owner/model"))
    Path("owner").mkdir()
    shutil.copyfile(INT8, "owner/model")
    assert (kvport.load("owner/model").info.precision, hub.asked) == ("int8", [])
    assert kvport.load("owner/model@main").info.precision == "fp32"


@pytest.mark.parametrize("command", ["run {}", "serve {}", "inspect {}", "export {} out.onnx"])
def test_a_url_gets_a_clear_message(cli, hub, command):
    url = f"http://127.0.0.1:{hub.server_port}/tiny.onnx"
    assert f"{url} is a URL" in cli.error(*command.format(url).split())
    assert not hub.asked


def test_the_address_of_a_hub_page_is_answered_with_its_name():
    with pytest.raises(kvport.KvportError, match=r"name: owner/model$"):
        kvport.load("https://huggingface.co/owner/model/blob/main/tiny.onnx")
