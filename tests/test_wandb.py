"""W&B logging: logged data, mode selection and failure handling."""

import json
import os
import socket
import sys
from pathlib import Path
from subprocess import check_output
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import toy
import wandb

from xnli_tta.core import hub
from xnli_tta.options import WandbOptions
from xnli_tta.runtime import tracking


@pytest.fixture
def unconfigured_wandb(monkeypatch):
    """Unset WANDB_MODE and reset W&B, which has no credentials in tests."""
    monkeypatch.delenv("WANDB_MODE")
    wandb.teardown()
    yield
    wandb.teardown()


def query_run(output_directory, *arguments):
    [run_directory] = Path(output_directory, "wandb").glob("offline-run-*")
    return json.loads(check_output([sys.executable, "-m", "wandb", "leet", *arguments, run_directory]))


def read_metric_history(output_directory, key):
    return [row[key] for row in query_run(output_directory, "history", "--keys", key)["rows"]]


def read_table(output_directory, name):
    [path] = Path(output_directory, "wandb").glob(f"offline-run-*/files/media/table/{name}_*")
    return json.loads(path.read_text())


def read_logged_bytes(output_directory):
    return b"".join(path.read_bytes() for path in Path(output_directory, "wandb").rglob("*") if path.is_file())


@pytest.mark.usefixtures("unconfigured_wandb")
def test_offline_runs_log_metrics_and_only_requested_texts(run_command, encoder, tmp_path):
    train_path = toy.write_csv(tmp_path / "train.csv", toy.generate_english_rows(90))
    run_command("fit", "--model.name", encoder, "--data.train", train_path, "--out", "fit", "--trainer.max_epochs", 2)
    assert [len(read_metric_history("fit", key)) for key in ("train/loss", "train/lr", "val/acc", "val/f1")] == [
        6,
        6,
        2,
        2,
    ]
    assert (
        max(read_metric_history("fit", "val/acc"))
        == json.loads(Path("fit/metrics.json").read_text())["best"]["val/acc"]
    )
    summary = query_run("fit", "summary")
    assert summary["state"] == "finished"
    assert summary["config"]["optimizer"]["lr"] == 5e-5
    assert summary["console"] == []
    assert sum(sum(row[1:]) for row in read_table("fit", "val/confusion")["data"]) == 9

    examples, translations = toy.generate_multilingual_rows(30, ["sw", "ur"])
    flags = ["--checkpoint", "fit", "--data.test", toy.write_csv(tmp_path / "test.csv", examples)]
    flags += ["--translations", toy.write_csv(tmp_path / "mt.csv", translations)]
    run_command("tta-test", *flags, "--out", "test")
    accuracy = json.loads(Path("test/results.json").read_text())["average"]["accuracy"]
    assert read_table("test", "test/results")["columns"] == ["language", "rows", *accuracy]
    assert read_table("test", "test/results")["data"][-1] == ["average", 30, *accuracy.values()]
    assert read_metric_history("test", "tta/running_acc/en")[-1] == pytest.approx(accuracy["en"])
    assert read_table("test", "test/methods")["data"][0][:3] == ["original", accuracy["original"], 1]
    chart_names = {
        path.name.split("_table")[0] for path in Path("test/wandb").glob("offline-*/files/media/table/charts/*")
    }
    assert chart_names >= {"accuracy_1", "accuracy_2", "gains", "weights", "cost", "confusion_calibrated"}
    assert b"Macro F1 against cost" in next(Path("test/wandb").rglob("report*.html")).read_bytes()
    assert len(read_metric_history("test", "tta/texts_per_second")) == 2
    assert all(list(Path(output_directory, "wandb/staging").rglob("tmp*")) for output_directory in ("fit", "test"))
    assert b"sees the" not in read_logged_bytes("fit")
    assert b"swsees" not in read_logged_bytes("test")
    assert not list(tmp_path.rglob("requirements.txt"))

    run_command("tta-test", *flags, "--out", "texts", "--wandb.examples", 5)
    assert len(read_table("texts", "test/examples")["data"]) == 5
    assert b"swsees" in read_logged_bytes("texts") or b"ursees" in read_logged_bytes("texts")


@pytest.mark.usefixtures("unconfigured_wandb")
def test_caller_run_remains_active(tmp_path):
    with wandb.init(mode="offline") as caller_run:
        with tracking.open_wandb_run(WandbOptions(), tmp_path, "fit", {}) as job_run:
            assert job_run.id != caller_run.id
        assert wandb.run is caller_run
        with pytest.raises(wandb.Error, match="finished"):
            job_run.log({"loss": 1})


def build_settings(base_url, mode="online", api_key="k" * 40):
    return SimpleNamespace(base_url=base_url, mode=mode, api_key=api_key, identity_token_file=None)


def test_online_mode_requires_credentials_and_reachable_server(http_server, monkeypatch, tmp_path):
    _, url, request_paths = http_server
    assert tracking.choose_wandb_mode(build_settings(url, api_key=None)) == "offline"
    assert tracking.choose_wandb_mode(build_settings(url, mode="offline")) == "offline"
    assert request_paths == []
    assert tracking.choose_wandb_mode(build_settings(url)) == "online"
    (tmp_path / "netrc").write_text(f"machine {url.split('/')[2]} login user password {'k' * 40}")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert tracking.choose_wandb_mode(build_settings(url, api_key=None)) == "online"

    monkeypatch.setattr(hub, "CONNECT_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        assert (
            tracking.choose_wandb_mode(build_settings(f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}"))
            == "offline"
        )


@pytest.mark.usefixtures("unconfigured_wandb")
def test_failed_online_start_falls_back_to_offline(http_server, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_BASE_URL", http_server[1])
    monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
    monkeypatch.setattr(tracking, "START_TIMEOUT_SECONDS", 2)
    with tracking.open_wandb_run(WandbOptions(), tmp_path, "fit", {}) as run:
        assert run.offline
    assert "/graphql" in http_server[2]


@pytest.mark.usefixtures("unconfigured_wandb")
def test_secrets_are_redacted_from_run_files(monkeypatch, tmp_path):
    argv = ["xnli-tta", "--data.archives", "https://user:SECRET@example.test/x", os.fsdecode(b"--input=caf\xe9.csv")]
    monkeypatch.setattr(sys, "argv", argv)
    with tracking.open_wandb_run(WandbOptions(), tmp_path, "fit", {"archives": "https://user:SECRET@example.test/x"}):
        pass
    assert b"https://***@example.test/x" in read_logged_bytes(tmp_path)
    assert b"SECRET" not in read_logged_bytes(tmp_path)
    assert sys.argv is argv


@pytest.mark.usefixtures("unconfigured_wandb")
def test_non_utf8_directory_disables_wandb(capfd):
    with tracking.open_wandb_run(WandbOptions(), Path(os.fsdecode(b"caf\xe9")), "tta-test", {}) as run:
        assert run.disabled
    assert "Traceback" not in capfd.readouterr().err


def test_log_and_finish_failures_are_warnings(monkeypatch, tmp_path, caplog):
    run = Mock(**{"log.side_effect": OSError("disk full"), "finish.side_effect": TimeoutError("timed out")})
    init_mock = Mock(return_value=run)
    monkeypatch.setattr(wandb, "init", init_mock)
    run.dir = "files"
    with tracking.open_wandb_run(WandbOptions(), tmp_path, "fit", {}):
        logger = tracking.TolerantWandbLogger(experiment=run, save_dir=tmp_path)
        logger.log_metrics({"loss": 1}, step=1)
        logger.log_metrics({"loss": 0}, step=2)
    assert caplog.text.count("disk full") == 1
    assert caplog.text.count("timed out") == 1
    assert init_mock.call_args.kwargs["settings"].finish_timeout == tracking.FINISH_TIMEOUT_SECONDS
