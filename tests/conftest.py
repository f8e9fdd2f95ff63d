import functools
import http.server
import os
import tempfile
import threading
from pathlib import Path

# No test may access the hub, a W&B account or the user's caches. The libraries read these when they are imported.
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]
os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "OMP_NUM_THREADS": "1",  # the models are tiny, and the tests run in parallel
    "PYTHONPATH": str(Path(__file__).parent),
}
for name in ("HF_HOME", "NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR"):
    os.environ[name] = str(Path(TEMPORARY_DIRECTORY.name, name))

# Tests that are not marked `gpu` expect CPU results. `make test-gpu` sets this variable and runs only `gpu` tests.
if not os.environ.get("XNLI_TTA_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import toy  # noqa: E402

from xnli_tta import cli  # noqa: E402
from xnli_tta.commands.fit import fit  # noqa: E402
from xnli_tta.options import FitData, ModelOptions, OptimizerOptions  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XNLI_TTA_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def real_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the third-party data in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return toy.save_tiny_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def fit_directory(encoder, tmp_path_factory):
    """Return a `fit` output directory whose model has learned the toy task."""
    directory = tmp_path_factory.mktemp("trained")
    train_path = toy.write_csv(directory / "train.csv", toy.generate_english_rows(1536))
    validation_path = toy.write_csv(directory / "validation.csv", toy.generate_english_rows(60, start=900))
    return fit(
        ModelOptions(name=encoder),
        FitData(train=train_path, validation=validation_path),
        OptimizerOptions(lr=5e-3),
        trainer=toy.TRAINER_OPTIONS | {"max_epochs": 3, "limit_val_batches": 0},
        out=str(directory / "fit"),
    )


@pytest.fixture
def run_command(capsys):
    """Return a function that runs a command in-process, asserts `status`, and returns stdout (stderr on failure)."""

    def run_and_capture(*arguments, status=0):
        capsys.readouterr()
        actual_status = cli.run_arguments([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert actual_status == status, captured.err
        return captured.err if status else captured.out

    return run_and_capture


@pytest.fixture
def http_server(tmp_path):
    """Yield a directory served on loopback, its URL, and the list of requested paths."""
    directory = tmp_path / "served"
    request_paths = []
    directory.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            request_paths.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield directory, f"http://127.0.0.1:{server.server_port}/", request_paths
        server.shutdown()
