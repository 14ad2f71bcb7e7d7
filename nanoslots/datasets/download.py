"""Downloads that go on after a cut, and that can take a few files out of a large zip."""

import io
import shutil
import ssl
import tarfile
import time
import zipfile
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock

import data
from data import InputError
from nanoslots import cache

PAUSES = (0, 0.5, 1, 2, 4)  # seconds before each try


class Remote(io.RawIOBase):
    """A file on a web server, to read and seek like a local one. A cut connection is opened again."""

    def __init__(self, url: str) -> None:
        self.url, self.position, self.size = url, 0, 0
        self.response: Any = None
        self.retry(self.connect)

    def retry(self, action: Callable[[], Any]) -> Any:
        for pause in PAUSES:
            time.sleep(pause)
            try:
                return action()
            except (OSError, HTTPException) as error:
                self.response, cause = None, error
                if isinstance(getattr(error, "reason", error), ssl.SSLCertVerificationError):
                    cure = "on macOS, run Python's Install Certificates.command; elsewhere, set SSL_CERT_FILE"
                    raise ConnectionError(f"Python does not trust the certificate of {self.url}; {cure}") from None
                if isinstance(error, HTTPError) and error.code < 500 and error.code != 429:
                    break  # the server has said no, and will again
        ways = "give a local copy with --data_dir or a mirror with --data_url; --data toy needs no network"
        raise ConnectionError(f"cannot download {self.url} ({cause}); {ways}")

    def connect(self) -> None:
        self.response = urlopen(Request(self.url, headers={"Range": f"bytes={self.position}-"}), timeout=20)
        start = self.position if self.response.status == 206 else 0
        if self.response.length is None:
            raise OSError("the server does not say how long the file is")
        self.size = start + self.response.length
        for done in range(start, self.position, 2**20):  # a server without ranges starts from the top
            wanted = min(2**20, self.position - done)
            if len(self.response.read(wanted)) < wanted:
                raise OSError("the connection was cut")

    def readinto(self, buffer: Any) -> int:
        def read() -> int:
            if self.response is None:
                self.connect()
            count: int = self.response.readinto(buffer)
            if not count:
                raise OSError("the connection was cut")
            self.position += count
            return count

        return self.retry(read) if self.position < self.size else 0

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self.position, self.size)[whence]
        if position != self.position:
            self.response, self.position = None, position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def fetch(url: str, path: Path, announce: bool = False) -> None:
    """Download a file, unless it is there. An earlier attempt's `.part` file is continued."""
    if path.exists():
        return
    remote, part = Remote(url), path.with_name(path.name + ".part")
    if announce:
        cache.reserve(path.parent, 2 * remote.size, f"downloading and unpacking {url}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):  # two runs must not append to one part
        if path.exists():
            return
        with part.open("ab") as file:
            start = remote.seek(file.tell())
            for _ in data.progress(range(start, remote.size, 2**20), f"megabytes of {path.name}"):
                end = min(remote.position + 2**20, remote.size)
                while remote.position < end:
                    file.write(remote.read(end - remote.position))
        part.replace(path)


def unzip(
    url: str,
    folder: Path,
    prefix: str,
    limit: int | None = None,
    index: Path | None = None,
    only: set[str] | None = None,
) -> None:
    """Unpack the first `limit` files whose names start with `prefix`, or `only` some. The rest is never downloaded.

    The names of them all are first written to `index`, in the zip's order. If the user has the zip, we read that.
    """
    name = url.rpartition("/")[2]
    copies = [
        above / inside / name for above in folder.absolute().parents[:2] for inside in ("", "zips", "annotations")
    ]
    url = str(next(filter(Path.is_file, copies), url))
    data.sweep(folder)
    try:
        with zipfile.ZipFile(url if Path(url) in copies else io.BufferedReader(Remote(url))) as archive:
            members = [m for m in archive.infolist() if m.filename.startswith(prefix) and not m.is_dir()]
            if index:
                with data.atomic(index) as draft:
                    draft.write_text("\n".join(Path(m.filename).name for m in members), "utf-8")
            members = [m for m in members if only is None or Path(m.filename).name in only]
            # Only the last part of a name is used, so that no archive can write outside `folder`.
            missing = [m for m in members[:limit] if not (folder / Path(m.filename).name).exists()]
            cache.reserve(folder, sum(m.file_size for m in missing), f"unpacking from {url}")
            for member in data.progress(missing, "unpacking files"):
                with data.atomic(folder / Path(member.filename).name) as draft:
                    draft.write_bytes(archive.read(member))
    except zipfile.BadZipFile as error:
        raise InputError(f"{url} is damaged: {error}") from None


def unpack(url: str, folder: Path, inside: str, keep: Path) -> None:
    """Fetch a whole zip or tar into `keep`, and make its folder `inside` into `folder`: all of it, or none."""
    file = keep / url.rpartition("/")[2]
    fetch(url, file, announce=True)
    data.sweep(folder.parent)
    try:
        with data.atomic(folder) as draft:
            shutil.unpack_archive(file, draft / "all", filter="data" if file.suffix == ".tar" else None)
            for part in (draft / "all" / inside).iterdir():
                part.rename(draft / part.name)
    except (shutil.ReadError, tarfile.TarError, zipfile.BadZipFile):
        raise InputError(f"{file} is damaged; delete it to download it again") from None
