"""Time every command on small and large inputs: as a subprocess, as a Python call, and as a peer script."""

import contextlib
import functools
import importlib
import io
import os
import time

import pandas as pd
from processes import (
    ALLOCATOR_ENVIRONMENT,
    TRAINER_ENVIRONMENTS,
    check_requirement,
    create_empty_cache,
    list_pairs,
    measure_command,
    measure_function,
)

lazy from xnli_tta import Predictor, cli

INPUT_ROW_COUNTS = {"1 row": 1, "100 rows": 100, "1,000 rows": 1000}
LONG_ROW_COUNT, PREMISES_PER_LONG_ROW = 20, 10


def print_measurement(title, seconds, peak_gigabytes):
    print(f"  {title}: {seconds:.2f} s, {peak_gigabytes:.2f} GB", flush=True)


def print_row(title, measurements):
    """Print a table row. `measurements` contains (seconds, peak GB) per input, or False for a skipped input."""
    formatted_seconds = " | ".join(f"{measurement[0]:.2f}" if measurement else "" for measurement in measurements)
    print(
        f"| {title} | {formatted_seconds} | {max(measurement[1] for measurement in measurements if measurement):.1f} |",
        flush=True,
    )


def build_inputs(french_rows, english_rows):
    """Return the input tables by title, with English text columns. A long row concatenates several premises."""
    table = french_rows.merge(english_rows[["id", "premise", "hypothesis"]], on="id", suffixes=("", "_en"))
    long_rows, unique_premise_rows = table.head(LONG_ROW_COUNT).copy(), table.drop_duplicates("premise")
    for column in ("premise", "premise_en"):
        long_rows[column] = [
            " ".join(unique_premise_rows[column].iloc[PREMISES_PER_LONG_ROW * row_index :][:PREMISES_PER_LONG_ROW])
            for row_index in range(LONG_ROW_COUNT)
        ]
    return {title: table.head(row_count) for title, row_count in INPUT_ROW_COUNTS.items()} | {
        f"{LONG_ROW_COUNT} long rows": long_rows
    }


def build_command_lines(checkpoint, translator, input_directory, output_directory):
    """Return each command's flags for the files in `input_directory`."""
    original_path, views_path = input_directory / "original.csv", input_directory / "views.csv"
    training_flags = [
        "--data.train",
        original_path,
        "--data.validation",
        input_directory.parent / "validation.csv",
        "--trainer.max_epochs",
        1,
    ]
    return {
        "predict": [
            "--checkpoint",
            checkpoint,
            "--views",
            "none",
            "--input",
            original_path,
            "--output",
            output_directory / "labelled.csv",
        ],
        "tta-test": ["--checkpoint", checkpoint, "--data.test", views_path, "--out", output_directory / "run"],
        "aggregate": ["--run", output_directory / "run", "--out", output_directory / "aggregate"],
        "translate": [
            "--input",
            original_path,
            "--output",
            output_directory / "english.csv",
            "--translator",
            translator,
        ],
        "fit": [
            "--model.name",
            checkpoint,
            "--model.max_length",
            128,
            *training_flags,
            "--out",
            output_directory / "fit",
        ],
        "audit": ["--data.train", input_directory.parent / "validation.csv", "--data.test", original_path],
    }


def is_timed(command_name, row_count, is_repeat=False):
    """Return False for fit on 1 row or at least 1,000, and for translate on at least 1,000 rows if `is_repeat`."""
    return (
        1 < row_count < 1000
        if command_name == "fit"
        else not (command_name == "translate" and is_repeat and row_count >= 1000)
    )


def measure_in_process(command_name, flag_lists, temporary_directory):
    """Return the duration in seconds of `command_name` for each of `flag_lists`, excluding imports."""
    cli.configure_allocators()
    for module_name in ("xnli_tta.training.job", "xnli_tta.tta.job"):
        importlib.import_module(module_name)

    def measure_seconds(index, flags):
        os.environ |= create_empty_cache(temporary_directory / str(index))
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as stderr:
            start_time = time.perf_counter()
            if cli.run_arguments([command_name, *map(str, flags)]):
                raise RuntimeError(stderr.getvalue())
        return time.perf_counter() - start_time

    return ([flags and measure_seconds(index, flags) for index, flags in enumerate(flag_lists)],)


def measure_predictor(checkpoint, tables, temporary_directory):
    predictor, durations = Predictor(checkpoint, views="none"), []
    for table in tables:
        start_time = time.perf_counter()
        predictor(list_pairs(table))
        durations.append(time.perf_counter() - start_time)
    return (durations,)


def measure_peer(command_name, checkpoint, converted_directory, table):
    """Return the peer script's total seconds, its peak memory in GB, and its seconds excluding startup."""
    english_pairs = list(zip(table["premise_en"], table["hypothesis_en"], strict=True))
    peer_calls = {
        "predict": ("peers.run_scoring_script", checkpoint, list_pairs(table)),
        "tta-test": ("peers.run_scoring_script", checkpoint, list_pairs(table) + english_pairs),
        "translate": ("peers.run_translation_script", converted_directory, list_pairs(table)),
        "fit": ("peers.train_model", checkpoint, table, None, 0, True),
    }

    def measure_script(environment):
        start_time = time.perf_counter()
        work_seconds, *_, peak_gigabytes = measure_function(*peer_calls[command_name], **environment)
        return time.perf_counter() - start_time, peak_gigabytes, work_seconds

    return min(map(measure_script, TRAINER_ENVIRONMENTS if command_name == "fit" else [ALLOCATOR_ENVIRONMENT]))


def measure_commands(checkpoint, translator, converted_directory, french_rows, english_rows, directory):
    tables = build_inputs(french_rows.iloc[:-12], english_rows)
    french_rows.tail(12).to_csv(directory / "validation.csv", index=False)
    build_flags = functools.partial(build_command_lines, checkpoint, translator)
    for title, table in tables.items():
        (input_directory := directory / title.replace(",", "")).mkdir()
        table.to_csv(input_directory / "views.csv", index=False)
        table.drop(columns=["premise_en", "hypothesis_en"]).to_csv(input_directory / "original.csv", index=False)
    inputs = [(directory / title.replace(",", ""), table) for title, table in tables.items()]
    measure_command(
        "translate", *build_flags(inputs[0][0], directory / "converting")["translate"]
    )  # converts and caches the translation model

    print(f"| Seconds | {' | '.join(tables)} | Peak GB |\n|{'---|' * (len(tables) + 2)}")
    for command_name in build_flags(directory, directory):
        measurements = [
            is_timed(command_name, len(table))
            and measure_command(
                command_name,
                *build_flags(input_directory, input_directory / "command")[command_name],
                **create_empty_cache(input_directory / f"cache-{command_name}"),
            )
            for input_directory, table in inputs
        ]
        print_row(f"`{command_name}`", measurements)
        flags = [
            is_timed(command_name, len(table), True)
            and build_flags(input_directory, input_directory / "python")[command_name]
            for input_directory, table in inputs
        ]
        seconds, peak_gigabytes = measure_function(measure_in_process, command_name, flags)
        print_row("Its function", [duration and (duration, peak_gigabytes) for duration in seconds])
        if command_name in ("aggregate", "audit"):
            continue
        measurements = [
            is_timed(command_name, len(table), True)
            and measure_peer(command_name, checkpoint, converted_directory, table)
            for _, table in inputs
        ]
        print_row("The peers' script", measurements)
        if command_name == "predict":
            seconds, peak_gigabytes = measure_function(measure_predictor, checkpoint, list(tables.values()))
            print_row("`Predictor`, loaded", [(duration, peak_gigabytes) for duration in seconds])
            print_row(
                "The peers' script, loaded",
                [(work_seconds, peak_gigabytes) for _, peak_gigabytes, work_seconds in measurements],
            )

    for command_name, flags in build_flags(directory / "missing", directory / "unused").items():
        seconds = measure_command(command_name, "--help")[0], measure_command(command_name, *flags, status=2)[0]
        check_requirement(
            f"  {command_name}: --help in {seconds[0]:.2f} s, an input error in {seconds[1]:.2f} s; must be under 1 s",
            max(seconds) < 1,
        )


def measure_large_tables(data_directory, directory):
    from simulated import simulate_table, write_score_table

    languages = [f"l{index}" for index in range(15)]
    splits = {"cross-fitted": [(7500, "test")], "with validation": [(5010, "test"), (2490, "validation")]}
    for title, split_sizes in splits.items():
        tables = [
            simulate_table(row_count, (0.6, 1.2, 0.9, 0.8), split, languages, seed=row_count)
            for row_count, split in split_sizes
        ]
        write_score_table(pd.concat(tables), directory=directory / title)
        flags = ["--run", directory / title, "--out", directory / f"{title} out"]
        print_measurement(f"aggregate, 15 x 7,500 x 4, {title}", *measure_command("aggregate", *flags))
    training_paths = (
        data_directory / name for name in ("xnli/validation.parquet", "xnli/test.parquet", "mnli/dev_matched.csv")
    )
    flags = ["--data.train", ",".join(map(str, training_paths)), "--data.test", data_directory / "watson/test.csv"]
    print_measurement("audit, 5,195 rows against 122,500", *measure_command("audit", *flags))
