"""XNLI's official archives, from a URL or a directory."""

import base64
import http.client
import shutil
import urllib.parse
import urllib.request
import zipfile
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from xnli_tta.core.redaction import redact_secrets
from xnli_tta.core.storage import compute_fingerprint, get_cache_directory, write_atomically
from xnli_tta.data.formats.rows import File
from xnli_tta.errors import InputError

OFFICIAL_XNLI = "xnli-official"
OFFICIAL_SPLIT_NAMES = {"validation": "dev", "dev": "dev", "test": "test"}


def find_official_examples(archives: str, split: str) -> File:
    return _find_member(archives, "XNLI-1.0.zip", f"xnli.{_parse_official_split(split)}.tsv")


def find_official_translations(archives: str, split: str) -> File:
    """Return the file of official machine translations into English for `split`."""
    return _find_member(archives, "XNLI-MT-1.0.zip", f"xnli.{_parse_official_split(split)}.en.tsv")


def _parse_official_split(split: str) -> str:
    if split not in OFFICIAL_SPLIT_NAMES:
        raise InputError(f"{OFFICIAL_XNLI} has the splits validation and test, not {split!r}. Pass one after a colon.")
    return OFFICIAL_SPLIT_NAMES[split]


def is_url(archives: str) -> bool:
    return archives.lower().startswith(("https://", "http://"))


def list_local_archives(archives: str) -> list[Path]:
    """Return the archives and unpacked files that may be read from the directory `archives`."""
    if is_url(archives):
        return []
    patterns = ("XNLI*-1.0.zip", "xnli.*.tsv", "*/xnli.*.tsv", "*/*/xnli.*.tsv")
    return sorted(path for pattern in patterns for path in Path(archives).expanduser().glob(pattern))


def _find_member(archives: str, archive_name: str, member_name: str) -> File:
    if is_url(archives):
        path = _download_archive(archives, archive_name)
    else:
        directory = Path(archives).expanduser()
        for pattern in (member_name, f"*/{member_name}", f"*/*/{member_name}"):
            if extracted_paths := sorted(directory.glob(pattern)):
                return extracted_paths[0]
        path = directory / archive_name
        if not zipfile.is_zipfile(path):
            raise InputError(
                f"--data.archives: {redact_secrets(archives)} contains neither {member_name} nor a valid "
                f"{archive_name}. Download {archive_name} to that directory."
            )
    with zipfile.ZipFile(path) as zip_file:
        members = [member for member in zip_file.namelist() if Path(member).name == member_name]
    if not members:
        raise InputError(f"{path} does not contain {member_name}. Delete it and download it again.")
    return zipfile.Path(path, members[0])


def build_request(archives: str, archive_name: str) -> urllib.request.Request:
    """Send the URL's user information as basic authentication, since urllib would parse it as part of the host."""
    try:
        url_parts = urllib.parse.urlsplit(archives)
        url_parts.port  # noqa: B018  # raises ValueError if a "/" in a password terminated the authority
    except ValueError:
        url_parts = None
    if url_parts is None or not url_parts.hostname or any(character.isspace() for character in archives):
        # The parser's own message may quote a part of the password.
        raise InputError("--data.archives is not a valid URL. Percent-encode any space, and any / ? # in a password.")
    user_information, _, host = url_parts.netloc.rpartition("@")
    archive_url = url_parts._replace(netloc=host, path=f"{url_parts.path.rstrip('/')}/{archive_name}").geturl()
    request = urllib.request.Request(archive_url)
    if user_information:
        credentials = base64.b64encode(urllib.parse.unquote_to_bytes(user_information)).decode()
        request.add_unredirected_header("Authorization", f"Basic {credentials}")
    return request


def _download_archive(archives: str, archive_name: str) -> Path:
    request = build_request(archives, archive_name)
    url = request.full_url.partition("?")[0]  # a query may contain a token under any name
    path = get_cache_directory() / "archives" / compute_fingerprint([request.full_url]) / archive_name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # under torchrun, all ranks call this concurrently
        if path.exists():
            return path
        with write_atomically(path) as staged_path, staged_path.open("wb") as file:
            try:
                with (
                    urllib.request.urlopen(request, timeout=30) as response,
                    tqdm.wrapattr(response, "read", total=response.length, desc=path.name) as tracked_response,
                ):
                    shutil.copyfileobj(tracked_response, file)
                file.flush()
                zipfile.ZipFile(staged_path).close()  # do not cache a truncated download or an error page
            except (OSError, UnicodeError, http.client.HTTPException, zipfile.BadZipFile) as error:
                raise InputError(
                    redact_secrets(f"Cannot download {url}: {error}.")
                    + " Download it manually, and pass its directory as --data.archives."
                ) from error
    return path
