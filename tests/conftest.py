import gzip
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
# Only tells a hang from a slow machine.
HANG_SECS = 600


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Files that share a costly fixture, or the folder `build`, stay on one worker."""
    for item in items:
        if item.path.parent.name == "hosts" or item.path.stem in ("test_same_bits", "test_package"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(autouse=True, scope="session")
def _environment(tmp_path_factory):
    """The checkout's podrun and this Python come first, and devices are cores."""
    monkeypatch = pytest.MonkeyPatch()
    folders = [ROOT / "target" / "release", Path(sys.executable).parent, os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
    monkeypatch.setenv("PODRUN_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    # Or each instance would compile PyTorch anew.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.chdir(ROOT)


@pytest.fixture
def script(tmp_path):
    def write(source):
        path = tmp_path / "program.py"
        path.write_text(textwrap.dedent(source))
        return path

    return write


@pytest.fixture(scope="session")
def shell():
    """Runs shell lines, and checks the exit code."""

    def run(lines, code=0):
        done = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", lines],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=HANG_SECS,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def few_images(tmp_path_factory):
    """The first 600 of each part of Fashion-MNIST."""
    folder = tmp_path_factory.mktemp("fashion-mnist")
    for file in Path("/usr/share/datasets/fashion-mnist").glob("*.gz"):
        size = 16 + 600 * 28 * 28 if "images" in file.name else 8 + 600
        with gzip.open(file) as content:
            (folder / file.name).write_bytes(gzip.compress(content.read(size)))
    return folder
