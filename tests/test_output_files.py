"""Overwrite rules for output files, and preservation of user files, permissions and symlinks."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import toy

from xnli_tta.core.storage import (
    CorruptFileError,
    open_table,
    read_versioned_json,
    recover_interrupted_write,
    write_atomically,
    write_json,
    write_table,
    write_text,
)
from xnli_tta.errors import InputError
from xnli_tta.runtime.locks import get_scratch_directory, lock_output_file
from xnli_tta.runtime.runs import (
    RunIdentity,
    choose_run_directory,
    get_working_directory,
    lock_run_directory,
)
from xnli_tta.translation.fault_log import FaultLog

OLD_PART_PATH = f"parts/{'a' * 16}/test-sw-000000.parquet"
NEW_PART_PATH = f"parts/{'b' * 16}/test-sw-000000.parquet"


def create_files(directory, relative_paths, content="old"):
    for name in relative_paths:
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


def create_run(command, relative_paths):
    with lock_run_directory(Path("out"), RunIdentity(command, {"seed": 0}), "old", overwrite=False):
        create_files("out", relative_paths)


def read_files(directory):
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    contents = {str(path.relative_to(directory)): path.read_text() for path in paths}
    return {name: content for name, content in contents.items() if not name.startswith(".") and name != "run.json"}


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_fit_overwrite_preserves_user_files():
    user_file_paths = [
        "notes.txt",
        "model/notes.txt",
        "model/model.onnx",
        "folds/2/plot.png",
        "folds/custom/metrics.json",
    ]
    create_run("fit", [*user_file_paths, "last.ckpt", "model/encoder/config.json", "folds/2/model/model.safetensors"])
    with lock_run_directory(Path("out"), RunIdentity("fit", {"seed": 1}), "new", overwrite=True) as start_run:
        start_run()
    assert read_files("out") == dict.fromkeys(user_file_paths, "old") | {"config.yaml": "new"}


def test_fit_overwrite_preserves_permissions_and_symlinks():
    create_run("fit", ["model/config.json", "last.ckpt"])
    Path("out/model").chmod(0o700)
    Path("out/last.ckpt").rename("large.ckpt").chmod(0o600)
    Path("out/last.ckpt").symlink_to("../large.ckpt")
    with lock_run_directory(Path("out"), RunIdentity("fit", {"seed": 1}), "new", overwrite=True) as start_run:
        start_run()
        write_text(Path("out/last.ckpt"), "new")
        write_text(Path("out/model/config.json"), "new")
    assert Path("large.ckpt").read_text() == "new"
    assert get_mode("large.ckpt") == 0o600
    assert get_mode("out/model") == 0o700


@pytest.mark.parametrize("name", ["config.yaml", "model/config.json"])
def test_overwrite_rejects_directory_without_manifest(name):
    create_files("out", [name])
    with pytest.raises(InputError, match=f"already contains {name}, and no run.json"):
        choose_run_directory("out", Path("default"), RunIdentity("fit", {}), overwrite=True)


def test_model_directory_replacement_preserves_user_files():
    user_file_paths = ["notes.txt", "onnx/config.json"]
    create_files("model", [*user_file_paths, "config.json", "head.safetensors", "encoder/config.json"])
    with write_atomically(Path("model")) as staged_path:
        create_files(staged_path, ["config.json"], "new")
    assert read_files(".") == {f"model/{name}": "old" for name in user_file_paths} | {"model/config.json": "new"}
    assert sorted(map(str, Path().glob("*/*/"))) == ["model/onnx"]


def overwrite_tta_run(error=None):
    working_directory = get_working_directory(Path("out"), overwrite=True)
    with lock_run_directory(Path("out"), RunIdentity("tta-test", {"seed": 1}), "new", overwrite=True) as start_run:
        start_run()
        is_resumed = (working_directory / NEW_PART_PATH).exists()
        create_files(working_directory, [NEW_PART_PATH, "results.json"], "new")
        if error:
            raise error
    return is_resumed


def test_run_is_preserved_until_replacement_completes():
    create_run("tta-test", [OLD_PART_PATH, "results.json", "bad_translations.jsonl", "parts/notes.txt"])
    Path("out/results.json").chmod(0o600)
    files_before = read_files("out")
    with pytest.raises(RuntimeError):
        overwrite_tta_run(RuntimeError())
    assert read_files("out") == files_before
    assert read_versioned_json(Path("out/run.json"))["settings"] == {"seed": 0}

    assert overwrite_tta_run() is True
    expected = dict.fromkeys([NEW_PART_PATH, "results.json", "config.yaml"], "new") | {"parts/notes.txt": "old"}
    assert read_files("out") == expected
    assert read_versioned_json(Path("out/run.json"))["settings"] == {"seed": 1}
    assert get_mode("out/results.json") == 0o600
    assert not Path("out/.replacement").exists()


def test_failed_tta_overwrite_preserves_previous_run(run_command, fit_directory):
    test_path = toy.write_csv(Path("test.csv"), toy.generate_multilingual_rows(9)[0])
    flags = ["tta-test", "--checkpoint", fit_directory, "--data.test", test_path, "--out", "out", "--overwrite"]
    run_command(*flags, "--views", "none")
    paths = [path for path in Path("out").rglob("*.*") if "wandb" not in path.parts]
    contents_before = [path.read_bytes() for path in paths]
    assert Path("out/results.json") in paths
    run_command(*flags, "--translator", "math:hypot", status=3)
    assert [path.read_bytes() for path in paths] == contents_before


def test_file_replacement_follows_symlink_and_preserves_mode():
    create_files("store", ["target.csv"])
    Path("store/target.csv").chmod(0o640)
    Path("link.csv").symlink_to("store/target.csv")
    write_text(Path("link.csv"), "new")
    assert Path("link.csv").is_symlink()
    assert read_files("store") == {"target.csv": "new"}
    assert get_mode("store/target.csv") == 0o640


def test_named_pipe_is_rejected_as_output():
    os.mkfifo("pipe.csv")
    with pytest.raises(InputError, match="device or a pipe"):
        write_text(Path("pipe.csv"), "new")


def test_scratch_directories_are_private():
    output_path = Path("out.csv")
    with lock_output_file(output_path), write_atomically(output_path) as staged_path:
        staged_path.touch()
        assert get_mode(get_scratch_directory(output_path)) == get_mode(staged_path.parent) == 0o700


@pytest.mark.parametrize(
    ("command_line", "input_flag"),
    [
        ("predict --input data --output data/test.csv", "--input"),
        ("predict --input data/test.csv --output hard_link.csv", "--input"),
        ("predict --input rows.csv.bad.jsonl --output rows.csv", "--input"),
        ("predict --input data --translations a.csv,out/table.csv --output out/table.csv", "--translations"),
        ("predict --input data --aggregator out --output out/scores.parquet", "--aggregator"),
        ("translate --input data --output data/test.csv", "--input"),
        ("tta-test --data.test out/table.csv --out out", "--data.test"),
        ("tta-test --aggregator out --out out", "--aggregator"),
        ("tta-test --config custom/config.yaml --out custom", "--config"),
    ],
)
def test_input_file_is_rejected_as_output(run_command, command_line, input_flag):
    create_run("tta-test", ["table.csv", "scores.parquet", "aggregator.json"])
    create_files(".", ["data/test.csv", "rows.csv.bad.jsonl", "custom/config.yaml"], "seed: 1")
    Path("hard_link.csv").hardlink_to("data/test.csv")
    assert f"is the input file of {input_flag}" in run_command(*command_line.split(), "--overwrite", status=2)


def test_non_utf8_path_round_trips():
    directory = Path(os.fsdecode(b"caf\xe9"))
    write_json(directory / "run.json", {"test": str(directory)})
    write_table(directory / "part.parquet", pa.table({"x": [1]}), {"test": str(directory)})
    with open_table(directory / "part.parquet") as (file, metadata):
        assert file.read().to_pydict() == {"x": [1]}
    assert metadata["test"] == read_versioned_json(directory / "run.json")["test"] == str(directory)


def test_fit_rejects_non_utf8_output_directory():
    with pytest.raises(InputError, match="is not UTF-8"):
        choose_run_directory(os.fsdecode(b"caf\xe9"), Path("default"), RunIdentity("fit", {}), overwrite=False)


def read_table(path):
    with open_table(path) as (file, _):
        return file.read(use_threads=False)


def test_corrupt_parquet_page_is_detected():
    path = Path("part.parquet")
    write_table(path, pa.table({"logits": [index / 7 for index in range(50)]}))
    content = bytearray(path.read_bytes())
    content[pq.read_metadata(path).row_group(0).column(0).data_page_offset - 3] ^= 1
    path.write_bytes(content)
    with pytest.raises(CorruptFileError, match=r"part\.parquet is corrupt"):
        read_table(path)


def test_table_without_checksums_opens():
    pq.write_table(pa.table({"x": [1]}, metadata={"xnli_tta": '{"format_version": 1}'}), "old.parquet")
    assert read_table(Path("old.parquet")).to_pydict() == {"x": [1]}


@pytest.mark.parametrize("has_replacement", [False, True])
def test_interrupted_directory_replacement_restores_the_users_files(has_replacement):
    backup_directory = Path(".model.0123abcd.old")
    backup_directory.mkdir()
    (backup_directory / "notes.txt").write_text("notes")
    (backup_directory / "config.json").write_text("previous")
    if has_replacement:
        Path("model").mkdir()
        Path("model/config.json").write_text("replacement")
    recover_interrupted_write(Path("model"))
    assert not backup_directory.exists()
    assert Path("model/notes.txt").read_text() == "notes"
    assert Path("model/config.json").read_text() == ("replacement" if has_replacement else "previous")


def test_fault_log_is_private():
    fault_log = FaultLog()
    fault_log.add_faults("en", "fr", '[["empty", "Bonjour", ""]]', False, True)
    fault_log.write_report(Path("faults.jsonl"))
    assert Path("faults.jsonl").stat().st_mode & 0o777 == 0o600


def test_exit_flushes_the_files_of_a_namespace_package():
    Path("plugins").mkdir()
    Path("plugins/writer.py").write_text("file = open('output.txt', 'w')\nfile.write('x')\n")
    script = "import plugins.writer; from xnli_tta.runtime import shutdown; shutdown.exit_without_teardown(0)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert Path("output.txt").read_text() == "x"
