"""The environment and the services that all tests share."""

import os
import shutil
import signal
import uuid
from pathlib import Path

import pytest

from tests.clusters import SharedCluster
from tests.services import BIN, ROOT, free_port, serving

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # makes Ray listen on 127.0.0.1
    RAY_worker_niceness="0",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "AWS_PROFILE", "AWS_ENDPOINT_URL_S3"):
    os.environ.pop(name, None)
# Under `nohup` or `&` these are ignored, and so would be by the commands that tests send them to.
# A handler, unlike that, is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def shared_data():
    if "HEADRACE_TEST_DATA" not in os.environ:
        pytest.skip("HEADRACE_TEST_DATA does not name a folder of public sample corpora")
    return Path(os.environ["HEADRACE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A real MinIO. The value is the environment that reaches it."""
    binary = shutil.which("minio", path=f"{ROOT}/.tools/minio/bin:{os.environ['PATH']}")
    if binary is None:
        pytest.skip("MinIO is not installed; `make test` installs it where micromamba exists")
    folder, port = tmp_path_factory.mktemp("minio"), free_port()
    user, password = "headrace-tester", uuid.uuid4().hex
    command = [binary, "server", folder / "data", "--address", f"127.0.0.1:{port}", "--quiet"]
    settings = {"UPDATE": "off", "BROWSER": "off", "CALLHOME_ENABLE": "off"}
    settings |= {"ROOT_USER": user, "ROOT_PASSWORD": password}
    environment = {f"MINIO_{key}": value for key, value in settings.items()}
    url = f"http://127.0.0.1:{port}"
    command += ["--certs-dir", folder / "certs"]
    with serving(command, f"{url}/minio/health/cluster", environment):
        yield {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": password,
            "AWS_REGION": "us-east-1",
        }


@pytest.fixture(scope="module")
def mlflow_server(tmp_path_factory):
    """The URL of a real tracking server."""
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [BIN / "mlflow", "server", "--workers=1", "--host=127.0.0.1", f"--port={port}"]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    command += [f"--backend-store-uri=sqlite:///{folder}/server.db"]
    with serving(command, f"http://127.0.0.1:{port}/health", quiet, folder):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def bucket(minio, monkeypatch):
    """The s3:// URL of an empty bucket, with the environment set to reach it."""
    import boto3

    for name, value in minio.items():
        monkeypatch.setenv(name, value)
    name = f"test-{uuid.uuid4().hex[:12]}"
    boto3.Session().client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def ranks():
    from tests.train.gloo import Ranks

    group = Ranks()
    yield group
    group.close()


@pytest.fixture(scope="session")
def shared_cluster():
    shared = SharedCluster()
    yield shared
    shared.stop()


@pytest.fixture(scope="module")
def cluster(shared_cluster):
    """One Ray cluster, in a process of its own, for all the tests that need just any."""
    shared_cluster.start()
    return shared_cluster


@pytest.fixture(scope="module")
def no_cluster(shared_cluster):
    """For modules that start their own: a small machine runs one at a time."""
    shared_cluster.stop()
