"""Opening and closing a W&B run: online if the service is reachable, otherwise offline, and never with a prompt."""

import logging
import netrc
import os
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lightning.pytorch.loggers import WandbLogger
lazy import wandb

from xnli_tta.core.hub import CONNECT_TIMEOUT_SECONDS, is_url_reachable
from xnli_tta.core.redaction import redact_secrets, redact_values
from xnli_tta.core.storage import is_utf8_path, write_text
from xnli_tta.data.messages import format_path
from xnli_tta.errors import InputError
from xnli_tta.options import WandbOptions

log = logging.getLogger(__name__)

START_TIMEOUT_SECONDS = 15
FINISH_TIMEOUT_SECONDS = 30
PUBLIC_API_HOST = "api.wandb.ai"


@contextmanager
def tolerate_wandb_failure(action: str) -> Iterator[None]:
    """Log an exception from the `with` block as a warning, since the job's results do not depend on W&B."""
    try:
        yield
    except Exception as error:  # wandb also raises OSError, TimeoutError and its service's errors
        log.warning("W&B failed to %s, which does not affect the job: %s", action, redact_secrets(str(error)))


class TolerantWandbLogger(WandbLogger):
    """A WandbLogger that stops logging metrics after its first failure, instead of failing the job."""

    has_failed = False

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.has_failed:
            return
        self.has_failed = True
        with tolerate_wandb_failure("log metrics"):
            super().log_metrics(metrics, step)
            self.has_failed = False


def _has_netrc_key(base_url: str) -> bool:
    hosts = [urlsplit(base_url).netloc]
    if base_url == wandb.Settings().base_url:
        hosts.append(PUBLIC_API_HOST)  # older wandb versions stored the key under this host
    try:
        entries = netrc.netrc(Path(os.environ.get("NETRC") or "~/.netrc").expanduser())
    except OSError, netrc.NetrcParseError:
        return False
    return any((credentials := entries.authenticators(host)) and credentials[2] for host in hosts)


def choose_wandb_mode(settings: Any) -> str:
    if settings.mode == "disabled":
        return "disabled"
    if settings.mode in ("offline", "dryrun"):
        return "offline"
    if not (settings.api_key or settings.identity_token_file or _has_netrc_key(settings.base_url)):
        return "offline"
    if not is_url_reachable(settings.base_url):
        log.info("W&B did not respond within %d seconds, so this run is offline.", CONNECT_TIMEOUT_SECONDS)
        return "offline"
    return "online"


def _init_run(mode: Any, run_id: str, output_directory: Path, init_arguments: dict[str, Any]) -> Any:
    settings = wandb.Settings(
        console="off",  # error messages may quote the user's text
        disable_git=True,
        save_code=False,
        x_save_requirements=False,
        x_disable_meta=True,
        silent=True,
        init_timeout=START_TIMEOUT_SECONDS,
        finish_timeout=FINISH_TIMEOUT_SECONDS,
        finish_timeout_raises=True,
    )
    run = wandb.init(
        id=run_id if mode == "online" else None,
        resume="allow" if mode == "online" else None,
        allow_val_change=True,
        mode=mode,
        dir=output_directory,
        reinit="create_new",
        settings=settings,
        **init_arguments,
    )
    run.define_metric("*", step_metric="trainer/global_step")
    return run


def _start_run(run_id: str, output_directory: Path, init_arguments: dict[str, Any]) -> Any:
    """Return a run in the first mode that starts without an error: online, offline or disabled."""
    modes = ["online", "offline", "disabled"]
    try:
        first_mode_index = modes.index(choose_wandb_mode(wandb.setup().settings))
    except (wandb.Error, ValueError) as error:  # an invalid WANDB_* variable
        raise InputError(f"W&B: {error}") from error
    if not is_utf8_path(output_directory.absolute()) and modes[first_mode_index] != "disabled":
        log.warning(
            "W&B is disabled, as it cannot write under %s, which is not UTF-8.",
            format_path(output_directory.absolute()),
        )
        first_mode_index = modes.index("disabled")
    for mode in modes[first_mode_index:-1]:
        with tolerate_wandb_failure(f"start an {mode} run"):
            run = _init_run(mode, run_id, output_directory, init_arguments)
            location = run.url if mode == "online" else f"offline. To upload: wandb sync {Path(run.dir).parent}"
            log.info("W&B: %s", location)
            return run
    try:
        return _init_run("disabled", run_id, output_directory, init_arguments)
    except wandb.Error as error:  # an invalid --wandb.* value
        raise InputError(f"W&B: {error}") from error


def _escape_surrogates(content: Any) -> Any:
    """Return `content` with the surrogates of non-UTF-8 file names escaped, recursively."""
    if isinstance(content, dict):
        return {key: _escape_surrogates(value) for key, value in content.items()}
    if isinstance(content, list):
        return list(map(_escape_surrogates, content))
    return content.encode(errors="backslashreplace").decode() if isinstance(content, str) else content


@contextmanager
def _sanitize_argv() -> Iterator[None]:
    """Temporarily redact and escape sys.argv, which wandb always copies into its settings."""
    original_argv = sys.argv
    sys.argv = _escape_surrogates(redact_values(original_argv))
    try:
        yield
    finally:
        sys.argv = original_argv


@contextmanager
def open_wandb_run(
    options: WandbOptions, output_directory: Path, job_type: str, config: dict[str, Any], overwrite: bool = False
) -> Iterator[Any]:
    """Yield a new run that is stored in `output_directory`. A run that the caller has open is not affected.

    Unless `overwrite` is set, an online run resumes the directory's previous run, and an offline run joins its group.
    """
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    id_path = output_directory / "wandb" / "id"
    if overwrite or not id_path.exists():
        write_text(id_path, uuid.uuid4().hex[:12])
    run_id = id_path.read_text()
    run_name = options.name or output_directory.absolute().name
    init_arguments = {
        "project": options.project or os.environ.get("WANDB_PROJECT", "xnli-tta"),
        "name": run_name,
        "group": options.group or os.environ.get("WANDB_RUN_GROUP", f"{run_name}-{run_id}"),
        "job_type": job_type,
        "config": redact_values(config),
    }
    with _sanitize_argv():
        run = _start_run(run_id, output_directory, _escape_surrogates(init_arguments))
    # Tables are staged inside the output directory, so that another machine that syncs it finds them.
    staging_directory = str(output_directory.absolute() / "wandb" / "staging")
    os.environ.setdefault("WANDB_DATA_DIR", staging_directory)
    exit_code = 1
    try:
        yield run
        exit_code = 0
    finally:
        with tolerate_wandb_failure(f"finish the run (`wandb sync` uploads what is under {id_path.parent})"):
            run.finish(exit_code=exit_code)
        if os.environ["WANDB_DATA_DIR"] == staging_directory:
            del os.environ["WANDB_DATA_DIR"]
