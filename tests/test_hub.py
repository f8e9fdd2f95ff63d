"""The hub's client against a loopback server: safetensors conversions, partial snapshots and error messages."""

import hashlib
import http.server
import json
import pickle
import threading
import zipfile
from io import BytesIO
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

from xnli_tta.core import hub
from xnli_tta.core.weights import CONVERSION_AUTHOR, CONVERSION_TITLE, require_safe_weights
from xnli_tta.errors import InputError

MODEL_NAME = "owner/model"
PARENT_COMMIT = "a" * 40
MAIN_COMMIT = "b" * 40
CONVERSION_COMMIT = "c" * 40
UNRELATED_COMMIT = "d" * 40
LEGACY_WEIGHTS = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)  # the magic number of the legacy torch format
FILES = {"config.json": b"{}", "vocab.json": b"{}", "notes.txt": b"notes", "pytorch_model.bin": LEGACY_WEIGHTS}
DATE = "2024-01-01T00:00:00.000Z"


class MockHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.trees = {MAIN_COMMIT: dict(FILES), CONVERSION_COMMIT: FILES | {"model.safetensors": b"converted"}}
        self.histories = {
            MAIN_COMMIT: [MAIN_COMMIT, PARENT_COMMIT],
            "refs/pr/4": [CONVERSION_COMMIT, MAIN_COMMIT, PARENT_COMMIT],
        }
        self.author = CONVERSION_AUTHOR
        self.is_gated = False
        self.paths = []

    def get_json(self, route, argument):
        if route == "discussions":
            discussion = {"title": CONVERSION_TITLE, "num": 4, "author": {"name": self.author}, "createdAt": DATE}
            discussion |= {"status": "open", "repo": {"name": MODEL_NAME, "type": "model"}, "isPullRequest": True}
            return {"count": 1, "start": 0, "discussions": [discussion]}
        if route == "commits":
            commits = self.histories[argument]
            return [{"id": commit, "authors": [], "date": DATE, "title": "", "message": ""} for commit in commits]
        if route == "tree":
            return [
                {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for path, content in self.trees[argument].items()
            ]
        return {"id": MODEL_NAME, "sha": MAIN_COMMIT}


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.paths.append(path)
        route, _, argument = path.partition(f"{MODEL_NAME}/")[2].partition("/")
        if self.server.is_gated:
            self.send_body(403, b"", {"X-Error-Code": "GatedRepo", "X-Error-Message": "Ask the owner for access."})
        elif route == "resolve":
            commit, _, file_name = argument.partition("/")
            content = self.server.trees[commit][file_name]
            self.send_body(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})
        else:
            self.send_body(200, json.dumps(self.server.get_json(route, argument)).encode(), {})

    do_HEAD = do_GET

    def send_body(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with MockHub() as mock_hub:
        threading.Thread(target=mock_hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        endpoint = f"http://127.0.0.1:{mock_hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "is_online", lambda: not constants.HF_HUB_OFFLINE)
        yield mock_hub
        mock_hub.shutdown()


def test_conversion_replaces_legacy_weights_online_and_offline(server, monkeypatch):
    hub.require_weights([MODEL_NAME], download=True)
    assert not any(path.endswith(".bin") for path in server.paths)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    snapshot_directory = hub.fetch_weights(MODEL_NAME)
    assert (snapshot_directory / "model.safetensors").read_bytes() == b"converted"
    assert (snapshot_directory / "config.json").is_file()


def test_conversion_of_an_earlier_commit_with_the_same_files_is_used(server):
    server.histories["refs/pr/4"] = [CONVERSION_COMMIT, PARENT_COMMIT]
    server.trees[MAIN_COMMIT] |= {"README.md": b"edited", "generation_config.json": b"{}"}
    assert hub.fetch_weights(MODEL_NAME).name == CONVERSION_COMMIT


@pytest.mark.parametrize("defect", ["author", "parent", "pytorch_model.bin", "config.json"])
def test_unverified_conversion_is_rejected(server, defect):
    if defect == "author":
        server.author = "third-party"
    elif defect == "parent":
        server.histories["refs/pr/4"] = [CONVERSION_COMMIT, UNRELATED_COMMIT, MAIN_COMMIT]
    else:
        server.trees[CONVERSION_COMMIT][defect] = b"other"
    with pytest.raises(hub.UnavailableError, match=r"before 1\.6.*spaces/safetensors/convert") as exception_info:
        hub.fetch_weights(MODEL_NAME)
    assert not exception_info.value.is_not_found


def test_zip_format_weights_need_no_conversion(server):
    server.author = "third-party"
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    server.trees[MAIN_COMMIT]["pytorch_model.bin"] = buffer.getvalue()
    assert (hub.fetch_weights(MODEL_NAME) / "pytorch_model.bin").is_file()


def test_local_legacy_weights_are_rejected():
    Path("pytorch_model.bin").write_bytes(LEGACY_WEIGHTS)
    with pytest.raises(InputError, match=r"before 1\.6.*hub name"):
        require_safe_weights(Path())


def test_offline_snapshot_requires_all_but_optional_files(server, monkeypatch):
    server.trees[MAIN_COMMIT]["model.safetensors"] = b"own"
    snapshot_directory = hub.fetch_weights(MODEL_NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (snapshot_directory / "notes.txt").unlink()
    assert hub.fetch_weights(MODEL_NAME) == snapshot_directory
    (snapshot_directory / "model.safetensors").unlink()
    with pytest.raises(hub.UnavailableError, match=r"missing model\.safetensors.*--download_only"):
        hub.fetch_weights(MODEL_NAME)


def test_gated_model_error_includes_the_server_message(server):
    server.is_gated = True
    with pytest.raises(hub.UnavailableError, match=r"gated repo.*Ask the owner for access") as exception_info:
        hub.fetch_weights(MODEL_NAME)
    assert not exception_info.value.is_not_found
