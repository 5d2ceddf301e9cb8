import importlib.util
import tarfile
from pathlib import Path

import pytest

build = pytest.importorskip("scikit_build_core.build")
ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("setting", "driver", "toolkit", "asks"),
    [
        ("AUTO", (13, 2), False, True),
        ("AUTO", (13, 0), True, False),
        ("AUTO", (12, 8), False, False),
        ("AUTO", None, False, False),
        ("ON", None, False, True),
        ("OFF", (13, 0), False, False),
    ],
)
def test_nvcc_comes_from_pypi_only_where_it_is_missing_and_would_run(
    setting, driver, toolkit, asks, monkeypatch, capsys
):
    path = ROOT / "build_support/backend.py"
    spec = importlib.util.spec_from_file_location("backend", path)
    spec.loader.exec_module(backend := importlib.util.module_from_spec(spec))
    monkeypatch.setenv("GNNLAYERS_CUDA", setting)
    backend._driver_version, backend._has_toolkit = lambda: driver, lambda: toolkit
    assert ("nvidia-cuda-nvcc==13.0.*" in backend.compiler_requirements()) == asks
    assert ("update the driver" in capsys.readouterr().err) == (driver == (12, 8))


def test_the_sdist_holds_plain_files_and_its_backend(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with tarfile.open(tmp_path / build.build_sdist(str(tmp_path))) as archive:
        members = {member.name.split("/", 1)[1]: member for member in archive}
    assert [name for name, member in members.items() if not member.isfile()] == []
    assert {"build_support/backend.py", "csrc/cuda/spmm.cu"} <= set(members)
