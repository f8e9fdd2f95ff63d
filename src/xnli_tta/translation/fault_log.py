"""Counters and reports for rejected translations."""

import json
import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from xnli_tta.core.storage import add_format_version, write_atomically

log = logging.getLogger(__name__)

PRIVATE_FILE_MODE = 0o600
MAX_LOGGED_FAULTS = 3
MAX_EXCERPT_LENGTH = 70


class FaultRecord(NamedTuple):
    """One line of the report. The field names are its JSON keys."""

    view: str
    language: str
    reason: str
    sentence: str
    output: str


@dataclass
class FaultLog:
    records: dict[FaultRecord, None] = field(default_factory=dict)  # an ordered set
    dropped_counts: Counter[str] = field(default_factory=Counter)  # of examples, by view
    truncated_count: int = 0

    def add_faults(self, view_name: str, language: str, faults_json: str, is_truncated: bool, is_dropped: bool) -> None:
        """Record one view of one example. `faults_json` is a list of [reason, sentence, output], or empty."""
        if is_truncated:
            self.truncated_count += 1
        if not faults_json:
            return
        self.dropped_counts[view_name] += int(is_dropped)
        for fault in json.loads(faults_json):
            self.records[FaultRecord(view_name, language, *fault)] = None

    def write_report(self, path: Path) -> list[str]:
        """Write the records to `path`, log a sample, and return notes that contain counts and no user text."""
        if self.records:
            lines = (json.dumps(add_format_version(record._asdict()), ensure_ascii=False) for record in self.records)
            with write_atomically(path) as staged_path:
                staged_path.touch(PRIVATE_FILE_MODE)  # it contains the user's sentences
                staged_path.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="backslashreplace")
            self._log_sample(path)
        else:
            path.unlink(missing_ok=True)
        notes = [self._format_view_note(view_name) for view_name in self.dropped_counts]
        if self.truncated_count:
            notes.append(f"Views of long texts, translated only up to the length limit: {self.truncated_count:,}.")
        return notes

    def _format_view_note(self, view_name: str) -> str:
        reason_counts = Counter(record.reason for record in self.records if record.view == view_name)
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in reason_counts.most_common())
        return (
            f"Rejected translations in the view {view_name}, replaced by their source sentence: {reasons}. "
            f"Examples that drop the view because over half of it was rejected: {self.dropped_counts[view_name]:,}."
        )

    def _log_sample(self, path: Path) -> None:
        log.info("The output file %s lists the %s rejected translations, such as:", path.name, f"{len(self.records):,}")
        record_by_reason = {record.reason: record for record in self.records}
        for record in list(record_by_reason.values())[:MAX_LOGGED_FAULTS]:
            sentence_excerpt = record.sentence[:MAX_EXCERPT_LENGTH]
            output_excerpt = record.output[:MAX_EXCERPT_LENGTH]
            log.info("  %s: %r became %r", record.reason, sentence_excerpt, output_excerpt)
