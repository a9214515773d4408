"""Downloads end whole or not at all, and no address's secret is stored or shown."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny

import steadydet
from steadydet.cli.main import run
from steadydet.config.schema import Config
from steadydet.core.urls import without_secrets
from steadydet.models.weights import download
from steadydet.run_folder.folder import local_weights
from steadydet.training.assignment import run_folder


@pytest.fixture
def server(trained, tmp_path, monkeypatch):
    """Serves a model at any path. Its `fault` can be "cut", "cut silently" or "stall"."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    content, ended = local_weights(trained).read_bytes(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append((self.path, self.headers["Authorization"]))
            self.send_response(200)
            if served.fault != "cut silently":
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if served.fault else content)
            if served.fault == "stall":
                ended.wait(60)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.fault, served.requests = None, []
        served.address = f"http://me:SECRET1@127.0.0.1:{served.server_port}/my m.pth?sig=SECRET2"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        ended.set()
        served.shutdown()


@pytest.mark.parametrize(
    ("text", "bare"),
    [
        ("from https://u:p@h.io/a.pth?X-Amz-Signature=1&b=%2F.", "from https://h.io/a.pth."),
        ("(http://h/a?token), http://u:p@ss@h/b#k", "(http://h/a), http://h/b"),
        ("https://h/a?sig=it's+x: gone", "https://h/a: gone"),
        ("old=s3://key:sec/ret@bucket/a?versionId=3", "old=s3://bucket/a"),
        ("gs://b/train-?????-of-00010 gs://b/part?.record", None),
        ("https://h/train-0000?-of-00010 https://h/a@2.jpg", None),
        ("abfs://box@account.example/train.record@10", None),
        ("C://ws//a?b=c what? me@home", None),
    ],
)
def test_only_secrets_leave_a_text(text, bare):
    assert without_secrets({"a": [text, 1]}) == {"a": [bare or text, 1]}


def test_a_signed_address_is_used_whole_and_kept_nowhere(server, shapes, tmp_path, capsys):
    out = tmp_path / "run"
    options = tiny.options(shapes, out, weights=server.address, steps=1, report={"html": True})
    for verb in ("config", "train"):
        assert run(tiny.command(verb, options)[3:]) == 0
    assert server.requests == [
        ("/my%20m.pth?sig=SECRET2", f"Basic {base64.b64encode(b'me:SECRET1').decode()}")
    ]

    index = out / "checkpoints" / "index.json"  # An earlier release stored the whole address.
    record = json.loads(index.read_text())
    record["resolved"]["weights"] = record["requested"]["weights"] = server.address
    index.write_text(json.dumps(record))
    resigned = options | {"weights": f"{server.address}3", "steps": 2}
    assert steadydet.train(**resigned)["steps"] == 2
    assert steadydet.train(out / "config.yaml", steps=3)["steps"] == 3

    shown = "".join(capsys.readouterr())
    assert "m.pth" in shown and "SECRET" not in shown
    assert not [
        file for file in out.rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()
    ]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("cut", "bytes arrived"), ("cut silently", "cannot read these"), ("stall", "timed out")],
)
def test_a_broken_download_is_not_kept(fault, cause, server, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_LONGEST_SILENCE_SECONDS", 1.0)
    server.fault = fault
    with pytest.raises(steadydet.InputError, match=rf"m\.pth.*{cause}") as raised:
        steadydet.load(server.address)
    assert "SECRET" not in str(raised.value)
    assert not list((tmp_path / "torch").glob("hub/checkpoints/*"))


def test_a_cut_copy_in_the_cache_is_replaced_and_a_whole_one_reused(server, tmp_path):
    steadydet.load(server.address)
    (cached,) = (tmp_path / "torch").glob("hub/checkpoints/*")
    cached.write_bytes(cached.read_bytes()[:5000])
    for _ in range(2):
        assert steadydet.load(server.address).name == "mask-rcnn-test_resnet"
    assert len(server.requests) == 2


def test_a_wrong_checksum_keeps_no_file(server, tmp_path):
    with pytest.raises(steadydet.InputError, match="checksum is wrong"):
        download.download(server.address, tmp_path / "new" / "a.pth", "not hex")
    assert not list((tmp_path / "new").iterdir())


def test_a_runs_default_folder_is_not_named_after_a_secret():
    config = Config(data="https://me:SECRET@host/train.record?a=SECRET.com&b=1")
    assert run_folder(config).path.name == "host-train"
