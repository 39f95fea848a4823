"""The tracking password, the tracking server's host names, preemption, waiting ranks and the Docker image."""

import json
import logging
import os
import re
import signal
import threading
import traceback
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import requires
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from mlflow.server.security_utils import INVALID_HOST_MSG, is_allowed_host_header

from syn2real.errors import InputError
from syn2real.studies import executors
from syn2real.tracking.redaction import redact_passwords
from syn2real.tracking.registry import load_checkpoint
from syn2real.tracking.store import create_client, wrap_store_errors
from syn2real.training import fit
from syn2real.training.distributed import CONTROL_TIMEOUT, DistributedContext

ROOT = Path(__file__).parents[1]
MANUAL = (ROOT / "docs/deployment.md").read_text()
PASSWORD = "s3cret%40phrase"


@pytest.fixture
def server(monkeypatch):
    """A tracking server on loopback with one model. It answers its `failure` to a path that has `failing_path`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            version = {"name": "a", "version": "1", "source": "mlflow-artifacts:/0/run/artifacts/checkpoints"}
            status, body = 200, json.dumps({"model_version": version} if "model-versions" in self.path else {})
            if server.failing_path in self.path:
                status, body = server.failure
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:{PASSWORD}@127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)  # restored afterwards
        yield server
        server.shutdown()


@pytest.mark.parametrize("failing_path", ["experiments", "model-versions", "mlflow-artifacts"])
@pytest.mark.parametrize("status", [404, 500])
def test_failed_request_does_not_reveal_password(server, failing_path, status, capfd):
    server.failing_path, server.failure = failing_path, (status, "failed")
    with pytest.raises(InputError) as error:
        load_checkpoint("models:/a/1", "detector")
    assert "s3cret" not in "".join([*traceback.format_exception(error.value), *capfd.readouterr()])


def test_password_is_masked_in_any_exception_and_log_record(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"postgresql://user:{PASSWORD}@database/mlflow")
    with pytest.raises(InputError, match=r"user:\*\*\*@database.* login with \*\*\* failed"), wrap_store_errors():
        raise ValueError("login with s3cret@phrase failed")
    with pytest.raises(ValueError, match="unrelated"), wrap_store_errors():
        raise ValueError("unrelated")
    record = logging.makeLogRecord({"msg": "retrying %s", "args": (os.environ["MLFLOW_TRACKING_URI"],)})
    for handler in logging.getLogger("mlflow").handlers:
        handler.filter(record)
    assert record.getMessage() == "retrying postgresql://user:***@database/mlflow"


@given(password=st.text("aZ9%@:/#?!$&", min_size=1))
def test_any_password_is_masked_in_its_uri(password):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", uri := f"postgresql://user:{password}@host/db")
        assert redact_passwords(f"cannot open {uri}.") == "cannot open postgresql://user:***@host/db."


def test_password_with_unescaped_delimiter_is_refused_before_any_request(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://user:s3cret/phrase@127.0.0.1")
    monkeypatch.setattr("mlflow.MlflowClient", None)
    with pytest.raises(InputError, match=r"^MLFLOW_TRACKING_URI: percent-encode the password, [^/]*$"):
        create_client()


def test_rejected_host_name_error_names_the_option(server):
    server.failing_path, server.failure = "", (403, INVALID_HOST_MSG)
    with pytest.raises(InputError, match="--allowed-hosts"):
        create_client()


def test_documented_servers_accept_the_documented_host_names():
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    compose_hosts = next(option for option in services["mlflow"]["command"] if "allowed-hosts" in option).split("=")[1]
    compose_hosts = re.sub(r"\$\{MLFLOW_EXTRA_HOSTS.*?}", re.search(r"EXTRA_HOSTS=([^`]+)", MANUAL)[1], compose_hosts)
    for host in ("mlflow:5000", *re.findall(r"MLFLOW_TRACKING_URI=http://(\S+)", MANUAL)):
        assert is_allowed_host_header(compose_hosts.split(","), host)
    assert is_allowed_host_header(re.search(r"--allowed-hosts '(.*)'", MANUAL)[1].split(","), "tracking-node:5000")


def test_training_image_installs_the_library_that_rasterio_needs():
    assert re.search(r"AS train\n(.*\n)*RUN .*apt-get install.* libexpat1", (ROOT / "docker/Dockerfile").read_text())


def test_manual_names_the_cuda_version_of_torch():
    if not (match := re.search(r"nvidia-nccl-cu(\d+)", " ".join(requires("torch")))):
        pytest.skip("torch is not a CUDA build")
    assert f"CUDA {match[1]}" in MANUAL


@pytest.mark.parametrize(
    ("step_signals", "unwinding_signals", "waiting_signals", "expected_events"),
    [
        ([signal.SIGTERM], [], [signal.SIGUSR2], ["saved", "waiting", "requeued"]),
        ([signal.SIGTERM], [signal.SIGUSR2, signal.SIGTERM], [], ["saved", "requeued"]),
        ([signal.SIGUSR2], [], [], ["saved", "requeued"]),
        ([signal.SIGTERM], [], [signal.SIGTERM], ["saved", "waiting"]),
    ],
    ids=["preempted", "preempted while saving", "timed out", "cancelled"],
)
def test_job_unwinds_and_is_requeued_unless_cancelled(
    monkeypatch, step_signals, unwinding_signals, waiting_signals, expected_events
):
    events = []

    def raise_signals(signal_numbers):
        for signal_number in signal_numbers:
            signal.raise_signal(signal_number)

    def run_step():
        try:
            raise_signals(step_signals)
        finally:
            raise_signals(unwinding_signals)
            events.append("saved")

    def requeue(*arguments):  # as submitit's handler does
        events.append("requeued")
        raise SystemExit(-1)

    def sleep(duration_s):
        events.append("waiting")
        raise_signals(waiting_signals)

    monkeypatch.setattr(executors, "time", SimpleNamespace(sleep=sleep))
    previous_handlers = {number: signal.signal(number, requeue) for number in (signal.SIGTERM, signal.SIGUSR2)}
    try:
        with pytest.raises(SystemExit):
            executors._RequeueableTask(1)(run_step)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    assert events == expected_events


@pytest.mark.parametrize("rank", [0, 1])
def test_ranks_wait_for_evaluation_in_the_control_group(monkeypatch, rank):
    events = []

    class StubTrainer:
        global_step = 1

        def __init__(self, callbacks, **options):
            self.fit = lambda *arguments, **options: callbacks[0].on_validation_epoch_end(self, None)

    monkeypatch.setattr(fit, "Trainer", StubTrainer)
    monkeypatch.setattr("torch.distributed.all_reduce", lambda tensor, operation, group: events.append(group))
    stub = MagicMock()
    task = fit.FitTask(stub, stub, range(4), Path("a.ckpt"), 0, stub, stub, 2)
    task(DistributedContext(2, 2, rank, "gloo"), None if rank else lambda step: events.append("evaluated"))
    assert events == ["evaluated", "gloo"][rank:]
    assert timedelta(days=1) < CONTROL_TIMEOUT
