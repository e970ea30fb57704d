"""Checkpoints and the run folder, on a disk and on an S3-compatible server."""

import shutil
import uuid
from functools import partial

import pytest
import torch
from pyarrow import fs

from raygrad.store.manifest import Attempt, Manifest
from raygrad.store.storage import Storage
from tests.launching.support import S3_VARIABLES, s3_server, s3_url
from tests.programs import Program
from tests.ranks import free_port


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    port = free_port()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in S3_VARIABLES.items():
            patch.setenv(name, value)
        with Program(*s3_server("127.0.0.1", port), cwd=tmp_path_factory.mktemp("s3")) as server:
            server.until(lambda: "Running on" in server.output)
            fs.FileSystem.from_uri(url := s3_url("127.0.0.1", port))[0].create_dir("bucket")
            yield url


@pytest.fixture(params=["disk", "s3"])
def storage(request, tmp_path):
    return Storage(tmp_path, request.getfixturevalue("s3") if request.param == "s3" else None, uuid.uuid4().hex)


def test_only_whole_checkpoints_count_and_the_newest_are_kept(storage, tmp_path):
    def fail(file):
        file.write(b"half")
        raise OSError("disk full")

    assert storage.newest_checkpoint() is None
    for step in 9, 10, 200:
        storage.write_checkpoint(step, partial(torch.save, step), keep=2)
    with pytest.raises(OSError, match="disk full"):
        storage.write_checkpoint(300, fail, keep=1)
    storage.write_checkpoint(400, lambda file: file.write(b"cut short"), keep=3)
    assert storage.newest_checkpoint() == 200
    storage.download_checkpoint(10, tmp_path / "copy")
    assert torch.load(tmp_path / "copy") == 10
    assert storage.is_taken()
    with pytest.raises(FileNotFoundError):
        storage.download_checkpoint(9, tmp_path / "copy")


def test_a_run_folder_reaches_another_machine_through_the_store(s3, tmp_path):
    first, second = (Storage(tmp_path / machine, s3, "run") for machine in "ab")
    Manifest({}, [Attempt(0, ["a"])]).write(first.folder)
    (first.folder / "requests").mkdir()
    (first.folder / "requests/1.ordered").write_text("{}")
    assert not second.is_taken()
    first.claim("one")
    second.claim("other")
    assert (first.is_owned_by("one"), second.is_owned_by("other")) == (False, True)
    first.upload()
    shutil.move(first.folder / "requests/1.ordered", first.folder / "requests/1.answered")
    first.upload()
    assert second.is_taken()
    second.download()
    assert Manifest.read(second.folder) == Manifest.read(first.folder)
    assert [path.name for path in second.folder.glob("requests/*")] == ["1.answered"]
