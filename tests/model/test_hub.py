"""Reading a model's files from a folder, and with the hub's own client from a stand-in server."""

import hashlib
import json
import logging
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from ipu_train.errors import UserError
from ipu_train.model.families import BUILT_IN, siglip, spec_of
from ipu_train.model.starting import hub, repository
from tests.hub_models import MEAN, Network
from tests.support import assert_all_close

FIRST, SECOND = "a" * 40, "b" * 40
NAME = "owner/name"


class Hub(BaseHTTPRequestHandler):
    """Serves a folder for each commit of one model, and counts the bytes of weights that leave."""

    def do_GET(self):
        _, kind, revision, file = re.match(
            r"/(api/models/)?[^/]+/[^/]+/(\w+)/(\w+)/?([^?]*)", self.path
        ).groups()
        commit = self.server.branches.get(revision, revision)
        folder = self.server.root / commit
        if NAME not in self.path:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif not folder.is_dir():
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif kind == "revision":
            self.reply(200, {}, json.dumps({"id": NAME, "sha": commit}).encode())
        elif kind == "tree":
            entries = [
                {"type": "file", "path": x.name, "size": x.stat().st_size, "oid": x.name}
                for x in folder.iterdir()
            ]
            self.reply(200, {}, json.dumps(entries).encode())
        elif (folder / file).is_file():
            self.send_file(folder / file, commit)
        else:
            self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    def do_HEAD(self):
        self.do_GET()

    def send_file(self, path, commit):
        data = path.read_bytes()
        headers = {"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": commit}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span:
            data = data[int(span[1]) : int(span[2]) + 1]
        if self.command == "GET" and path.suffix == ".safetensors":
            if self.server.sent >= self.server.allowance:
                return self.reply(403, {})
            self.server.sent += len(data)
        return self.reply(206 if span else 200, headers, data)

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    pytest.importorskip("huggingface_hub")
    client = repository._client()
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root = tmp_path / "hub"
    server.branches = {"main": FIRST}
    server.sent = 0
    server.allowance = float("inf")
    server.go_offline = lambda: monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", True)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    constants = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in constants.items():
        monkeypatch.setattr(client.constants, name, value)
    client.HfFileSystem.clear_instance_cache()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def saved(kind, folder):
    """Saves a tiny model, and gives its tensors."""
    Network(kind).save(folder)
    return load_file(folder / "model.safetensors")


def shard(folder):
    """Splits a model's weights in two files, as `transformers` does."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {x: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, x in enumerate(tensors)}
    for file in set(files.values()):
        save_file({x: y for x, y in tensors.items() if files[x] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def tensors_of(source, skipped=()):
    return hub.read_tensors(hub.locate(source), skipped)


def test_a_folder_of_shards_is_read_whole_or_refused(tmp_path):
    folder = tmp_path / "model"
    tensors = saved("vit", folder)
    shard(folder)
    assert_all_close(tensors_of(str(folder)), tensors, 0)
    (folder / "model-00002-of-00002.safetensors").rename(tmp_path / "other.safetensors")
    with pytest.raises(UserError, match="lacks model-00002-of-00002"):
        tensors_of(str(folder))
    index = {"weight_map": {"x": "../other.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="files beside it"):
        tensors_of(str(folder))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_download_says_its_size_once_and_then_works_offline(server, caplog, is_sharded):
    tensors = saved("vit", server.root / FIRST)
    if is_sharded:
        shard(server.root / FIRST)
    caplog.set_level(logging.INFO, repository.log.name)
    assert_all_close(tensors_of(NAME), tensors, 0)
    server.go_offline()
    assert_all_close(tensors_of(NAME), tensors, 0)
    assert len(re.findall(rf"Downloading .* of {NAME}, once: 0 MB", caplog.text)) == 1 + is_sharded


def test_a_revision_keeps_its_weights_when_the_branch_moves_on(server):
    old, new = saved("vit", server.root / FIRST), saved("dinov2", server.root / SECOND)
    server.branches.update(main=SECOND, v1=FIRST)
    assert_all_close(tensors_of(NAME), new, 0)
    for revision in (FIRST, "v1"):
        assert hub.locate(f"{NAME}@{revision}").revision == FIRST
        assert_all_close(tensors_of(f"{NAME}@{revision}"), old, 0)
    spec = spec_of(f"hf:{NAME}@v1")
    found = spec.pretrained((16, 16), spec.implied_options()["hf-params"])
    assert found.version == {"source": NAME, "revision": FIRST, "digest": hub.digest_of(old)}
    assert hub.digest_of(old) != hub.digest_of(new)


@pytest.mark.parametrize("name", [name for name, spec in BUILT_IN.items() if spec.pretrained])
def test_our_own_names_are_pinned_to_commits(server, name):
    server.go_offline()
    with pytest.raises(UserError, match=r"hf download \S+ --revision [0-9a-f]{40}`"):
        BUILT_IN[name].pretrained((224, 224), {})


def test_only_the_image_tower_is_downloaded(server, monkeypatch):
    monkeypatch.setattr(repository, "_CHUNK_BYTES", 4000)
    tensors = saved("siglip", server.root / FIRST)
    tower = {name: x for name, x in tensors.items() if name.startswith("vision_model.")}
    left_out = sum(x.nbytes for name, x in tensors.items() if name not in tower)
    whole = Path(server.root, FIRST, "model.safetensors").stat().st_size

    server.allowance = whole - left_out - 4000
    with pytest.raises(UserError, match="Check the name and the connection"):
        tensors_of(NAME, siglip.TEXT_TENSORS)
    server.allowance = whole
    server.sent = 0
    assert_all_close(tensors_of(NAME, siglip.TEXT_TENSORS), tower, 0)
    assert server.sent == whole - left_out
    server.go_offline()
    assert_all_close(tensors_of(NAME, siglip.TEXT_TENSORS), tower, 0)


def test_a_cached_model_with_no_preprocessor_config_is_the_same_offline(server, caplog):
    saved("vit", server.root / FIRST)
    Path(server.root, FIRST, "preprocessor_config.json").unlink()
    online = spec_of(f"hf:{NAME}").implied_options()
    server.go_offline()
    assert spec_of(f"hf:{NAME}").implied_options() == online
    assert not caplog.text


def test_a_preprocessor_config_that_was_never_cached_is_missed_aloud(server, caplog):
    saved("vit", server.root / FIRST)
    tensors_of(NAME)
    server.go_offline()
    mean = spec_of(f"hf:{NAME}").implied_options()["hf-params"]["mean"]
    assert mean == (0.5, 0.5, 0.5) != tuple(MEAN)
    assert "No preprocessor_config.json" in caplog.text


def test_failures_of_the_hub(server, monkeypatch):
    saved("vit", server.root / FIRST)
    Path(server.root, FIRST, "model.safetensors").unlink()
    Path(server.root, SECOND).mkdir()
    server.branches["empty"] = SECOND
    refusals = {
        "owner/other": "no model of that name",
        f"{NAME}@v9": "has no revision v9",
        f"{NAME}@empty": "has no config.json",
        f"{NAME}@": "hf:OWNER/NAME@REVISION",
        NAME: "has no model.safetensors",
    }
    for source, reason in refusals.items():
        with pytest.raises(UserError, match=reason):
            tensors_of(source)
    server.go_offline()
    with pytest.raises(UserError, match="Without a network, run `hf download owner/new"):
        tensors_of("owner/new")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UserError, match="need an extra"):
        tensors_of(NAME)
