"""Local MLflow servers for tests, on unused loopback ports."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path


def fetch_url(url):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60).read()


def post_json(url, body):
    return json.loads(
        fetch_url(urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"}))
    )


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def run_ui_server():
    """Run `syn2real ui` in a subprocess, and yield its URL."""
    port = find_free_port()
    with subprocess.Popen([sys.executable, "-m", "syn2real", "ui", "--port", str(port)]) as ui:
        try:
            yield _wait_until_healthy(ui, port)
        finally:
            ui.terminate()


@contextmanager
def run_tracking_server(port):
    """Serve ./mlruns and its artifacts, and yield the URL. The server is stopped by SIGKILL, to simulate a crash."""
    command = [sys.executable, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", "sqlite:///mlruns/mlflow.db"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, env=environment, start_new_session=True) as server:
        try:
            yield _wait_until_healthy(server, port)
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@contextmanager
def run_model_server(model_uri, tracking_uri):
    """Run `mlflow models serve` in this Python environment, and yield its URL."""
    port = find_free_port()
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", model_uri, "--port", str(port)]
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # it starts uvicorn by name
    environment = os.environ | {"MLFLOW_TRACKING_URI": tracking_uri, "PATH": search_path}
    with subprocess.Popen([*command, "--env-manager", "local"], env=environment, start_new_session=True) as server:
        try:
            yield _wait_until_healthy(server, port)
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def _wait_until_healthy(server, port):
    url = f"http://127.0.0.1:{port}"
    for _ in range(240):
        try:
            fetch_url(f"{url}/health")
            return url
        except OSError:
            assert server.poll() is None
            time.sleep(0.5)
    raise TimeoutError(url)
