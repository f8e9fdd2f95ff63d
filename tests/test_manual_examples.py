"""The code examples in docs/architecture.md, docs/python.md and tests/released/python.md."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import toy

from xnli_tta import Predictor
from xnli_tta.options import ModelOptions

REPOSITORY_ROOT = Path(__file__).parents[1]


def read_code_blocks(page_path, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page_path).read_text(), re.S)


PYTHON_EXAMPLES = list(
    dict.fromkeys(read_code_blocks("tests/released/python.md", "python") + read_code_blocks("docs/python.md", "python"))
)


@pytest.mark.parametrize("script", PYTHON_EXAMPLES, ids=range(len(PYTHON_EXAMPLES)))
def test_python_example_runs_unchanged(script, fit_directory, capsys, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # so that the value from `seed_everything` is removed afterwards
    shutil.copytree(fit_directory / "model", ModelOptions.name)  # a local directory takes precedence over the hub
    examples, translations = toy.generate_multilingual_rows(60, start=3000)
    toy.write_csv(Path("train.csv"), toy.generate_english_rows(60, start=6000))
    toy.write_csv(Path("validation.csv"), toy.generate_english_rows(9, start=900))
    toy.write_csv(Path("test.csv"), examples)
    toy.write_csv(Path("english.csv"), translations)
    exec(script, {})
    assert re.search(r"average +60 .*100\.0", capsys.readouterr().out)


@pytest.fixture
def plugin_modules(monkeypatch, tmp_path):
    """Save each example of docs/architecture.md under the file name given in its first line."""
    monkeypatch.syspath_prepend(tmp_path)
    paths = []
    for source in read_code_blocks("docs/architecture.md", "python"):
        paths.append(Path(source.splitlines()[0].removeprefix("# ")))
        paths[-1].write_text(source)
    yield
    for path in paths:
        sys.modules.pop(path.stem, None)


@pytest.mark.usefixtures("plugin_modules")
def test_view_and_method_examples_run_through_tta_test_and_predict(run_command, fit_directory):
    rows = [row | {"language": "en"} for row in toy.generate_english_rows(90, start=3000)]
    rows = [row | {"premise": f"{row['premise']} {index}".upper()} for index, row in enumerate(rows)]
    toy.write_csv(Path("test.csv"), rows)
    toy.write_csv(Path("new.csv"), rows[:6])
    shutil.copytree(fit_directory, "checkpoints/mine")
    [command_block] = read_code_blocks("docs/architecture.md", "sh")
    for line in command_block.replace("\\\n", "").splitlines():
        run_command(*shlex.split(line.removeprefix("python -m xnli_tta ")))

    aggregator = json.loads(Path("runs/plugins/aggregator.json").read_text())
    assert (aggregator["method"], aggregator["views"]) == ("weighted", ["original", "lowercase"])
    assert pd.read_csv("labels.csv")["prediction"].tolist() == [row["label"] for row in rows[:6]]
    prediction = Predictor(aggregator="runs/plugins")((rows[0]["premise"], rows[0]["hypothesis"]), "en")
    assert prediction.views["lowercase"].text == (rows[0]["premise"].lower(), rows[0]["hypothesis"])
