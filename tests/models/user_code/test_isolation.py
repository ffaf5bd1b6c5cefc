"""The user's code changes no earlier file and leaves nothing running, under the kernel's isolation and without it."""

import gc
import os
import pickle
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, nullcontext
from pathlib import Path

import pytest
import tokenizers
import torch

import kvport
from kvport_common.errors import KvportError, Remedy
from kvport_exporter import export
from kvport_models import isolated
from kvport_models.user_code.running import guarded, isolation

HEAD = """
import bz2, logging, multiprocessing, os, shutil, sqlite3, subprocess, sys, threading, time
from pathlib import Path
import numpy as np, safetensors.torch, sentencepiece, tokenizers, torch
"""
REDIRECTED = [
    "open('out/a.txt', 'w').write('new'); assert open('out/a.txt').read() == 'new'",
    "open('out/a.txt', 'a').write('!'); assert Path('out/a.txt').read_text() == 'earlier!'",
    "open('link', 'w').close()",
    "os.close(os.open('out/a.txt', os.O_WRONLY | os.O_TRUNC))",
    "logging.FileHandler('out/a.txt', 'w').close()",
    "data = np.memmap('out/a.txt', np.uint8); assert len(data) == 7; data[:] = 0; data.flush()",
    "torch.save(torch.ones(3), f='out/a.txt'); assert torch.load('out/a.txt').sum() == 3",
    "safetensors.torch.save_file({'w': torch.ones(3)}, 'out/a.txt')",
    "tokenizers.Tokenizer(tokenizers.models.BPE()).save('out/a.txt')",
    "shutil.copyfile('out/a.model', 'out/a.txt')",
    "os.makedirs('new/deep'); torch.save(torch.ones(3), 'new/deep/w'); os.rename('new', 'newer')\n"
    "assert torch.load('newer/deep/w', mmap=True).sum() == 3; os.symlink('out', 'newer/out')",
    "os.mkdir('latest'); open('latest/a.txt', 'w').close(); shutil.rmtree('latest'); os.symlink('out', 'latest')",
    "os.makedirs('new/deep'); open('new/deep/f', 'x').close(); shutil.rmtree('new'); open(os.devnull, 'w')",
    "sqlite3.connect('new.db').execute('create table t (x)').connection.close()",
    "thread = threading.Thread(target=lambda: open('out/a.txt', 'w')); thread.start(); thread.join()",
]
REFUSED_WITHOUT_ISOLATION = [
    "os.remove('out/a.txt'); assert not os.path.exists('out/a.txt')",
    "os.remove('link'); os.symlink('elsewhere', 'link')",
    "shutil.rmtree('out'); os.mkdir('out'); assert not os.listdir('out')",
    "shutil.move('out', 'old')",
    "open('new', 'w').close(); os.replace('new', 'out/a.txt')",
    "os.link('out/a.txt', 'new'); open('new', 'w').close()",
    "os.truncate('out/a.txt', 0)",
    "os.chmod('out/a.txt', 0o400)",
    "bz2.open('out/a.txt', 'wt').close()",
    "with sqlite3.connect('runs.db') as runs: runs.execute('drop table runs')",
    "tokenizers.models.BPE().save('out')",
    "sentencepiece.SentencePieceTrainer.train(input='out/a.txt', model_prefix='out/a', vocab_size=9, minloglevel=2)",
    "os.system('echo > out/a.txt')",
    "subprocess.run(['rm', 'out/a.txt'], check=True)",
    "multiprocessing.get_context('fork').Process(target=os.remove, args=['out/a.txt']).start()",
]

needs_isolation = pytest.mark.skipif(
    "not isolated(lambda _: isolation.overlays is not None, print)", reason="This system offers no isolation."
)


@pytest.fixture(autouse=True)
def project(tmp_path, own_imports):
    make_project()


def make_project():
    os.mkdir("out")
    for name in ("a.txt", "a.model", "vocab.json"):
        Path("out", name).write_text("earlier")
    os.utime("out/a.txt", (time.time() + 3600,) * 2)
    os.symlink("out/a.txt", "link")
    with closing(sqlite3.connect("runs.db")) as runs:
        runs.execute("create table runs (loss)")


def files():
    return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in Path().rglob("*")}


def run(code):
    with guarded(["script.py"]):
        exec(HEAD + code, names := {})
    return names


def assert_isolated(codes):
    def job(_):
        before = files()
        for code in codes:
            run(code)
            assert files() == before, f"The export sees what was written by: {code}"
        Path("out/a.txt").write_text("later")  # As a forward pass might, once the script has ended.

    before = files()
    isolated(job, print)
    assert files() == before


@needs_isolation
def test_isolated_code_sees_its_writes_and_nobody_else_does():
    assert_isolated(REDIRECTED + REFUSED_WITHOUT_ISOLATION)


@needs_isolation
@pytest.mark.skipif("os.geteuid() != 0", reason="The other tests already run without root.")
def test_isolation_needs_no_root():
    def as_another_user():
        os.setgid(4321)
        os.setuid(4321)
        isolation.call_libc("prctl", 4, 1)  # PR_SET_DUMPABLE, as in any process that a user starts.
        make_project()
        assert_isolated([REDIRECTED[1], *REFUSED_WITHOUT_ISOLATION[1:5]])

    run("")  # Imports, which the other user may be unable to read.
    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o755)
        own = Path(shared, "root's, with: punctuation", "own")
        own.mkdir(parents=True)
        os.chown(own, 4321, 4321)
        os.chdir(own)
        process = torch.multiprocessing.get_context("fork").Process(target=as_another_user)
        process.start()
        process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("code", REDIRECTED)
def test_without_isolation_a_write_goes_to_a_copy(code):
    before = files()
    run(code)
    assert files() == before


@pytest.mark.parametrize("code", REFUSED_WITHOUT_ISOLATION)
def test_without_isolation_other_harm_is_refused(code):
    before = files()
    with pytest.raises(PermissionError, match="offers kvport no isolation"):
        run(code)
    assert files() == before


def test_without_isolation_a_thread_that_lingers_can_write_nothing():
    code = """
go_on, tried = threading.Event(), threading.Event()
def save():
    while not tried.is_set():
        try:
            go_on.wait()
            torch.save({}, 'out/a.txt')
        except BaseException:
            if go_on.is_set() and attempts.append(1) is None and len(attempts) == 3:
                tried.set()
attempts = []
threading.Thread(target=save).start()
time.sleep(0.05)
"""
    before = files()
    names = run(code)
    assert pickle.loads(pickle.dumps((open, torch.save))) == (open, torch.save)  # They are still wrapped.
    names["go_on"].set()
    assert names["tried"].wait(30) and files() == before
    Path("out/a.txt").write_text("The caller's own threads are free to write.")


def test_the_callers_process_is_left_as_it_was():
    def state():
        return torch.get_default_dtype(), dict(os.environ), sys.argv, os.getcwd(), threading.Thread.start, torch.save

    before = state()
    run("torch.set_default_dtype(torch.float64); os.environ['SET_BY_SCRIPT'] = '1'; os.chdir('out')")
    assert state() == before


@needs_isolation
def test_a_daemon_ends_with_the_job():
    reading, writing = os.pipe()
    isolated(lambda _: subprocess.Popen(["sleep", "600"], pass_fds=[writing], start_new_session=True).pid, print)
    os.close(writing)
    os.set_blocking(reading, False)
    assert os.read(reading, 1) == b""  # Nobody holds the other end any more.
    os.close(reading)


@needs_isolation
def test_a_job_does_not_wait_for_the_callers_tokenizer_threads(monkeypatch):
    def job(_):
        threading.Timer(60, os._exit, [1]).start()
        return len(tokenizer.encode_batch(["a"] * 64))

    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.encode_batch(["a"] * 64)
    assert isolated(job, print) == 64


@needs_isolation
def test_messages_errors_and_named_folders_come_through():
    def job(tell):
        tell("half way")
        Path("out/a.txt").write_text("kept")
        raise KvportError("No.", Remedy(context="N"))

    heard = []
    with pytest.raises(KvportError, match=r"No\.") as refusal:
        isolated(job, heard.append, [Path("out").absolute()])
    assert (heard, Path("out/a.txt").read_text()) == (["half way"], "kept")
    assert refusal.value.remedy.options == {"context": "N"}
    with pytest.raises(KvportError, match="exit status 3"):
        isolated(lambda _: os._exit(3), print)
    with pytest.raises(KeyboardInterrupt):
        isolated(lambda tell: tell(signal.SIGINT) or time.sleep(600), signal.raise_signal)


@pytest.mark.slow
@pytest.mark.parametrize("has_namespaces", [True, False])
def test_an_export_either_way(has_namespaces, monkeypatch):
    """The caller has used OpenMP's threads, which a careless fork would wait for for ever."""
    if not has_namespaces:
        monkeypatch.setattr(isolation, "enter_namespaces", lambda: isolation.call_libc("unshare", -1))
    model = torch.nn.Sequential(torch.nn.Embedding(4, 8), torch.nn.Linear(8, 4))
    torch.save(model.state_dict(), "net.pt")
    Path("net.py").write_text("""
import torch
def build():
    return torch.nn.Sequential(torch.nn.Embedding(4, 8), torch.nn.Linear(8, 4))
torch.ones(1 << 20).exp()
torch.save(build().state_dict(), "net.pt")
""")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
    torch.set_num_threads(threads)
    before, stages = Path("net.pt").read_bytes(), []
    export(
        "net.pt", "m.onnx", model="net.py:build", context=8, tokenizer=list("abcd"), threads=2, progress=stages.append
    )
    file = kvport.load("m.onnx")
    assert (Path("net.pt").read_bytes(), stages[0], file.tokenizer.encode("db")) == (before, "[1/3] Loading", [3, 1])
    torch.testing.assert_close(torch.from_numpy(file.logits([3, 1])), model(torch.tensor([3, 1])))


@pytest.mark.parametrize("fails", [False, True])
def test_without_isolation_forward_passes_and_finalizers_are_guarded_too(fails, monkeypatch):
    monkeypatch.setattr(isolation, "can_fork", lambda: False)
    Path("train.py").write_text("""
import torch
class Net(torch.nn.Sequential):
    def forward(self, ids):
        open("out/a.txt", "w").close()
        return super().forward(ids)
    def __del__(self, open=open):
        open("out/a.model", "w").close()
net = Net(torch.nn.Embedding(4, 8), torch.nn.Linear(8, 4))
net(torch.tensor([[1, 2, 3]]))
""")
    torch.save(torch.nn.Sequential(torch.nn.Embedding(4, 8), torch.nn.Linear(8, 4)).state_dict(), "net.pt")
    options = {"script": "train.py", "context": 8, "tokenizer": "none", "kv_cache": "int8" if fails else None}
    with pytest.raises(kvport.KvportError, match="fused attention") if fails else nullcontext():
        export("net.pt", "m.onnx", progress=lambda stage: Path("out/vocab.json").write_text(stage), **options)
    gc.collect()
    assert (Path("out/a.txt").read_text(), Path("out/a.model").read_text()) == ("earlier", "earlier")
    assert Path("out/vocab.json").read_text().startswith("[")  # The caller's own callback may write.
    assert Path("m.onnx").exists() != fails
