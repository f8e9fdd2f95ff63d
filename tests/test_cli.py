"""Flags, config files, exit statuses and process setup."""

import errno
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest
import toy
import yaml

from xnli_tta import cli
from xnli_tta.core.config import list_packaged_configs
from xnli_tta.errors import TranslatorError
from xnli_tta.runtime.trainer import build_trainer


def read_printed_config(run_command, *arguments):
    return yaml.safe_load(run_command(*arguments, "--print_config"))


def test_flags_override_merged_config_files(run_command):
    config = read_printed_config(
        run_command, "fit", "--trainer.devices", 4, "--config", "xlm-r-large", "--config", "multi-gpu"
    )
    assert config["optimizer"]["lr"] == 5e-6
    assert config["trainer"].items() >= {"devices": 4, "strategy": "ddp", "max_epochs": 3}.items()


@pytest.mark.parametrize("name", list_packaged_configs())
def test_printed_config_round_trips(run_command, name):
    command = "tta-test" if name.startswith(("experiment", "most")) else "fit"
    Path("printed.yaml").write_text(run_command(command, "--config", f"configs/{name}.yaml", "--print_config"))
    assert read_printed_config(run_command, command, "--config", "printed.yaml") == read_printed_config(
        run_command, command, "--config", name
    )
    assert read_printed_config(run_command, command, "--config", name) != read_printed_config(run_command, command)


def test_default_config_equals_paper_config(run_command):
    assert read_printed_config(run_command, "fit", "--config", "paper") == read_printed_config(
        run_command, "fit", "--trainer.max_epochs", 2, "--model.max_length", 128
    )


def test_no_is_parsed_as_language_code(run_command):
    Path("a.yaml").write_text("data: {language: no, languages: [no, sv]}\noverwrite: true")
    config = read_printed_config(run_command, "tta-test", "--config", "a.yaml", "--views", "no,de")
    assert config["data"].items() >= {"language": "no", "languages": ["no", "sv"]}.items()
    assert config["views"] == "no,de"
    assert config["overwrite"] is True


def test_empty_config_section_is_ignored(run_command):
    Path("empty.yaml").write_text("data:\n  # limit: 5\ntrainer:\nmodel:\n")
    assert read_printed_config(run_command, "fit", "--config", "cpu", "--config", "empty.yaml") == read_printed_config(
        run_command, "fit", "--config", "cpu"
    )


def test_none_flag_value_is_parsed_as_null(run_command):
    flags = ["--data.validation=None", "--data.limit=None", "--trainer.max_time=None", "--data.class_weights=True"]
    actual = read_printed_config(run_command, "fit", "--config", "cpu", *flags)
    assert actual["data"].items() >= {"validation": None, "limit": None, "class_weights": True}.items()
    assert actual["trainer"]["max_time"] is None


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--adaptive", True),
        ("--adaptive --encoding=utf-16", True),
        ("--adaptive false", False),
        ("--adaptive=true", True),
    ],
)
def test_boolean_flag_value_is_optional(run_command, flags, expected):
    assert read_printed_config(run_command, "predict", *flags.split())["adaptive"] is expected


@pytest.mark.parametrize(
    ("error", "status", "expected"),
    [
        (TranslatorError("503 for url: https://example.test/v2?key=SECRET"), 3, "v2?key=***"),
        (OSError(errno.ENOSPC, "No space left on device"), 2, f"temporary directory {tempfile.gettempdir()}"),
    ],
)
def test_error_is_converted_to_message_and_exit_status(run_command, monkeypatch, error, status, expected):
    monkeypatch.setattr(cli, "run_command", Mock(side_effect=error))
    assert expected in run_command("predict", status=status)


@pytest.mark.parametrize(
    ("import_plugin", "expected_output"), [("", "handler\n"), ("import plugin", "handler\nteardown\n")]
)
def test_exit_runs_handlers_and_skips_teardown_unless_user_code_is_loaded(import_plugin, expected_output):
    Path("plugin.py").touch()
    script = f"""
import atexit, os
from xnli_tta.runtime.shutdown import exit_without_teardown
{import_plugin}
class Resource:
    def __del__(self, write=os.write):
        write(1, b"teardown\\n")
resource = Resource()
atexit.register(print, "handler")
exit_without_teardown(3)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (3, expected_output, "")


def test_package_import_is_lazy_and_leaves_environment_unchanged():
    script = """
import os, sys
environment = dict(os.environ)
import xnli_tta
print(dict(os.environ) == environment, "numpy" in sys.modules)
"""
    environment = {name: value for name, value in os.environ.items() if name != "THP_MEM_ALLOC_ENABLE"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "True False\n"


@pytest.mark.parametrize(("kernel_setting", "expected"), [("always [madvise]", "1"), ("[always] madvise", None)])
def test_command_line_enables_huge_pages_under_madvise(monkeypatch, kernel_setting, expected):
    Path("enabled").write_text(kernel_setting)
    monkeypatch.setattr(cli, "HUGE_PAGE_SETTING_PATH", Path("enabled"))
    monkeypatch.setattr(os, "environ", {})
    cli.configure_allocators()
    assert os.environ.get("THP_MEM_ALLOC_ENABLE") == expected


EXPECTED_ERRORS = {
    "train": "no command 'train'",
    "fit --epochs 3": "--epochs",
    "fit --config absent.yaml": "Shipped configs: cpu",
    "fit --data.limit 0": "--data.limit must be at least 1",
    "fit --seed -1": "--seed",
    "fit --data.train absent.csv": "no file absent.csv",
    "fit --data.train typo.csv": "unknown label 'netural'",
    "fit --data.train unlabelled.csv": "no label column",
    "fit --data.train test.csv --data.validation typo.csv": "no rows in sw",
    "fit --data.train test.csv --model.name ./absent/model": "not a model directory",
    "fit --model.batch_norm": "needs --model.head",
    "fit --data.weights 1,x": "--data.weights must be above 0",
    "fit --folds 1": "--folds must be at least 2",
    "predict --checkpoint model --input test.csv": "--output",
    "predict --checkpoint model --input test.csv --output a.docx": "must be a file that ends in",
    "predict --aggregator absent --input test.csv --output a.csv": "there is no absent",
    "predict --input test.csv --output a.csv --data.labels a,b": "only with --format kaggle",
    "predict --encoding klingon": "unknown text encoding klingon",
    "audit --data.train test.csv": "--data.test",
    "aggregate": "needs --run",
    "tta-test --tolerance -1": "--tolerance",
    "tta-test": "Run fit first",
    "tta-test --checkpoint model --data.test absent.tsv": "no file absent.tsv",
    "tta-test --checkpoint model --data.test test.csv --translator none": "pass a file with --translations",
    "tta-test --checkpoint model --data.test test.csv --data.languages sw,xx": "unknown language 'xx'",
    "tta-test --checkpoint model --data.test test.csv --data.languages sw,pt": "no rows in pt",
    "tta-test --checkpoint model --data.test test.csv --translations other.csv": "matches no example",
}


def test_invalid_input_exits_2_before_torch_is_imported(tmp_path):
    toy.write_csv(tmp_path / "test.csv", toy.generate_multilingual_rows(9)[0])
    toy.write_csv(tmp_path / "other.csv", toy.generate_multilingual_rows(9, start=90)[1])
    toy.write_csv(
        tmp_path / "typo.csv", [*toy.generate_english_rows(9), toy.generate_english_rows(1)[0] | {"label": "netural"}]
    )
    toy.write_csv(tmp_path / "unlabelled.csv", [{"premise": "a", "hypothesis": "b"}])
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"id2label": dict(enumerate(toy.CLASSES))}))
    script = (
        "import sys; from xnli_tta.cli import run_arguments\n"
        "import xnli_tta.report.run_files, xnli_tta.report.results\n"
        "print([run_arguments(line.split()) for line in sys.argv[1:]], 'torch' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script, *EXPECTED_ERRORS], capture_output=True, text=True)
    assert process.stdout.strip() == f"{[2] * len(EXPECTED_ERRORS)} False", process.stderr
    for message, expected in zip(process.stderr.split("error: ")[1:], EXPECTED_ERRORS.values(), strict=True):
        assert expected in message
    assert not Path("runs").exists()
    assert not Path("checkpoints").exists()


@pytest.mark.parametrize(("flag", "value"), [("epochs", 3), ("max_epochs", "many"), ("accelerator", "cuda")])
def test_invalid_trainer_option_exits_2(run_command, encoder, tmp_path, flag, value):
    train_path = toy.write_csv(tmp_path / "train.csv", toy.generate_english_rows(30))
    flags = ["--model.name", encoder, "--data.train", train_path, f"--trainer.{flag}", value]
    assert run_command("fit", *flags, status=2).startswith("error: --trainer")


def test_demo_prints_table_and_disclaimer(run_command, encoder):
    output = run_command("demo", "--checkpoint", encoder)
    assert [line.split()[:2] for line in output.splitlines()[2:5]] == [["de", "12"], ["fr", "12"], ["sw", "12"]]
    assert "shows the workflow, not a result" in output
    assert "model-labelled" in Path("runs/demo/tta-test/report.html").read_text()
    assert "lack the view" not in output
    assert run_command("demo", "--checkpoint", encoder) == output


def test_trainer_options_instantiate_classes():
    options = {
        "callbacks": ["LearningRateMonitor"],
        "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}},
        "strategy": {"class_path": "SingleDeviceStrategy", "init_args": {"accelerator": "CPUAccelerator"}},
        "limit_val_batches": 1,
    }
    trainer = build_trainer(options)
    assert "LearningRateMonitor" in [type(callback).__name__ for callback in trainer.callbacks]
    assert trainer.logger.save_dir == "logs"
    assert type(trainer.limit_val_batches) is int
