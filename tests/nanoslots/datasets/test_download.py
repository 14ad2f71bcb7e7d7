"""Downloads that are cut, partial or refused."""

import shutil
import ssl
import zipfile
from urllib.error import URLError

import numpy as np
import pytest

from nanoslots.datasets import download
from tests.helpers.commands import fails


@pytest.mark.parametrize("ranges", [True, False])
def test_an_earlier_part_is_continued(server, tmp_path, ranges):
    server.ranges, content = ranges, np.random.default_rng(0).bytes(5000)
    (server.root / "f").write_bytes(content)
    (tmp_path / "f.part").write_bytes(content[:1234])
    download.fetch(f"{server.url}/f", tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == content and server.requests[-1] == ("f", 1234 * ranges)


def test_part_of_a_zip(server, tmp_path):
    with zipfile.ZipFile(server.root / "a.zip", "w") as archive:
        for name in ["other/0", "x/1", "x/../../2", "x/3"]:
            archive.writestr(name, name * 9000)
    download.unzip(f"{server.url}/a.zip", tmp_path / "out", "x/", 2)
    assert {p.name: p.read_text()[:3] for p in (tmp_path / "out").iterdir()} == {"1": "x/1", "2": "x/."}
    shutil.copy(__file__, server.root / "b.zip")
    with pytest.raises(ValueError, match="b.zip is damaged"):
        download.unzip(f"{server.url}/b.zip", tmp_path / "out", "x/")


def test_a_refused_download_names_the_ways_out(run, server):
    assert "--data_dir or a mirror with --data_url" in fails(run, "--data", "movi_e", "--data_url", server.url)


def test_a_certificate_that_is_not_trusted_gets_its_cure_at_once(monkeypatch, tmp_path):
    tries = []

    def refuse(*_, **__):
        tries.append(1)
        raise URLError(ssl.SSLCertVerificationError(1, "certificate verify failed"))  # as urllib wraps it

    monkeypatch.setattr(download, "urlopen", refuse)
    with pytest.raises(ConnectionError, match="does not trust the certificate.*Install Certificates.command"):
        download.fetch("https://127.0.0.1:9/f", tmp_path / "f")
    assert len(tries) == 1
