import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import scipy.io

from fasttucker import datasets


@pytest.fixture
def origin(tmp_path, monkeypatch):
    """A loopback server in place of the real origin, with a made-up tensor."""
    file = io.BytesIO()
    scipy.io.savemat(file, {"tensor": np.arange(8.0).reshape(2, 2, 2)})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            self.send_response(200)
            self.end_headers()
            self.wfile.write(server.content)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.requests = file.getvalue(), 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(datasets, "_NYC_TAXI_URL", f"http://127.0.0.1:{server.server_port}/t")
        monkeypatch.setattr(
            datasets, "_NYC_TAXI_SHA256", hashlib.sha256(server.content).hexdigest()
        )
        monkeypatch.setattr(datasets.pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("FASTTUCKER_DATA", raising=False)
        yield server
        server.shutdown()


def test_the_file_is_fetched_once_and_its_zeros_left_out(origin):
    for _ in range(2):
        assert datasets.nyc_taxi().values.tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert origin.requests == 1


def test_a_changed_file_is_refused_and_not_cached(origin, tmp_path):
    origin.content += b"x"
    with pytest.raises(ValueError, match="SHA256"):
        datasets.nyc_taxi()
    assert not list((tmp_path / "cache").iterdir())


def test_a_local_copy_saves_the_download(origin, tmp_path, monkeypatch):
    np.savez(tmp_path / "nyc_taxi.npz", indices=[[0, 1, 2]], values=[9.0], shape=[3, 3, 3])
    monkeypatch.setenv("FASTTUCKER_DATA", str(tmp_path))
    assert datasets.nyc_taxi().values.tolist() == [9]
    assert origin.requests == 0
