"""Against an archive written here, and a server on the loopback address."""

import base64
import hashlib
import io
import pickle
import socket
import tarfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from torchvision.datasets import CIFAR10

from lightning_interventions.data import download, load_cifar10
from lightning_interventions.errors import InterventionError

PLANES = np.random.default_rng(0).integers(256, size=(60, 3, 32, 32), dtype=np.uint8)


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def archive(monkeypatch):
    """The official layout with ten images a file, and torchvision's checksums set to match."""
    names = [*(name for name, _ in CIFAR10.train_list), "test_batch"]
    files = {
        name: pickle.dumps({"data": planes.reshape(10, -1), "labels": list(range(10))})
        for name, planes in zip(names, np.split(PLANES, 6), strict=True)
    }
    files["batches.meta"] = pickle.dumps({"label_names": list("abcdefghij")})
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(f"{CIFAR10.base_folder}/{name}")
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    sums = {name: hashlib.md5(content).hexdigest() for name, content in files.items()}
    monkeypatch.setattr(CIFAR10, "train_list", [[name, sums[name]] for name in names[:5]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", sums["test_batch"]]])
    monkeypatch.setattr(CIFAR10, "meta", CIFAR10.meta | {"md5": sums["batches.meta"]})
    monkeypatch.setattr(CIFAR10, "tgz_md5", hashlib.md5(packed.getvalue()).hexdigest())
    return packed.getvalue()


@pytest.fixture
def server(archive):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append(self.path)
            served.credentials = self.headers["Authorization"]
            if self.path.startswith("/private"):
                return self.send_error(403, f"No access to {self.path}")
            time.sleep(0.2)  # so that parallel jobs overlap
            self.send_response(200)
            self.send_header("Content-Length", str(len(archive)))
            self.end_headers()
            self.wfile.write(archive[:500] if self.path == "/cut" else archive)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.url = [], f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, daemon=True).start()
        yield served
        served.shutdown()


def test_an_archive_put_in_place_is_read(tmp_path, archive):
    (tmp_path / CIFAR10.filename).write_bytes(archive)
    data = load_cifar10(tmp_path)
    assert np.array_equal(data.train.pixels, PLANES[:50].transpose(0, 2, 3, 1))
    assert np.array_equal(data.test.pixels, PLANES[50:].transpose(0, 2, 3, 1))
    assert data.train.labels.tolist() == list(range(10)) * 5
    assert load_cifar10(tmp_path, train_size=20).train.labels.bincount().tolist() == [2] * 10


def test_parallel_jobs_share_one_download(tmp_path, server):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: load_cifar10(tmp_path, url=f"{server.url}/whole"), range(3)))
    assert server.requests == ["/whole"]
    assert [len(data.train) for data in results] == [50] * 3


def test_a_cut_download_leaves_no_archive(tmp_path, server):
    with pytest.raises(InterventionError, match="Cannot download"):
        load_cifar10(tmp_path, url=f"{server.url}/cut")
    assert not list(tmp_path.glob("*tar.gz*"))


@pytest.mark.parametrize("listens", [False, True])
def test_with_no_answer_it_says_where_to_put_the_archive(tmp_path, monkeypatch, listens):
    monkeypatch.setattr(download, "CONNECT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        with pytest.raises(InterventionError, match=f"put {CIFAR10.filename} in {tmp_path}, .*experiment=quickstart"):
            load_cifar10(tmp_path, url=f"http://127.0.0.1:{silent.getsockname()[1]}/")


def test_a_mirror_gets_its_password_and_the_terminal_does_not(tmp_path, server, capsys):
    load_cifar10(tmp_path, url=server.url.replace("//", "//ada:op%40l@") + "/whole?token=garnet")
    assert server.requests == ["/whole?token=garnet"]
    assert base64.b64decode(server.credentials.removeprefix("Basic ")) == b"ada:op@l"
    said = capsys.readouterr().err
    assert "Downloading" in said and "op%40l" not in said and "garnet" not in said


@pytest.mark.parametrize("form", ["{}/private/garnet", "{}/private?key=garnet", "{}/a b?key=garnet", "garnet:{}"])
def test_a_failed_download_does_not_repeat_the_url(tmp_path, server, capsys, form):
    with pytest.raises(
        InterventionError, match=r"from data\.url \((the server answered 403|it is not a valid)"
    ) as raised:
        load_cifar10(tmp_path, url=form.format(server.url))
    assert "garnet" not in "".join(traceback.format_exception(raised.value)) + capsys.readouterr().err


def test_unpacking_replaces_no_file(tmp_path, archive):
    (tmp_path / CIFAR10.filename).write_bytes(archive)
    load_cifar10(tmp_path)
    (tmp_path / CIFAR10.base_folder / "test_batch").unlink()
    assert len(load_cifar10(tmp_path).test) == 10
    (altered := tmp_path / CIFAR10.base_folder / "data_batch_2").write_text("noisy labels")
    with pytest.raises(InterventionError, match="data_batch_2 is not CIFAR-10's"):
        load_cifar10(tmp_path)
    assert altered.read_text() == "noisy labels"


def test_a_wrong_archive_is_named_and_kept(tmp_path):
    (tmp_path / CIFAR10.filename).write_text("something else")
    with pytest.raises(InterventionError, match="MD5 differs"):
        load_cifar10(tmp_path)
    assert (tmp_path / CIFAR10.filename).read_text() == "something else"
