import importlib.util
import tarfile
from pathlib import Path

import pytest

build = pytest.importorskip("scikit_build_core.build")
ROOT = Path(__file__).parents[1]


@pytest.fixture
def backend(monkeypatch):
    for name in ("GNNLAYERS_CPU", "GNNLAYERS_CUDA"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.36"))
    spec = importlib.util.spec_from_file_location("backend", ROOT / "build_support/backend.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize(
    ("setting", "driver", "toolkit", "asks"),
    [
        ("AUTO", (13, 2), False, True),
        ("AUTO", (13, 0), True, False),
        ("AUTO", (12, 8), False, False),
        ("AUTO", None, False, False),
        ("", None, False, False),
        ("ON", None, False, True),
        ("OFF", (13, 0), False, False),
    ],
)
def test_nvcc_comes_from_pypi_only_where_it_is_missing_and_would_run(
    setting, driver, toolkit, asks, backend, monkeypatch, capsys
):
    monkeypatch.setenv("GNNLAYERS_CUDA", setting)
    backend._driver_version, backend._has_toolkit = lambda: driver, lambda: toolkit
    assert ("nvidia-cuda-nvcc==13.0.*" in backend.compiler_requirements()) == asks
    assert ("update the driver" in capsys.readouterr().err) == (driver == (12, 8))


def test_a_new_glibc_gets_an_nvcc_that_takes_its_headers(backend, monkeypatch):
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.42"))
    backend._driver_version, backend._has_toolkit = lambda: (13, 0), lambda: False
    assert "nvidia-cuda-nvcc==13.2.*" in backend.compiler_requirements()


@pytest.mark.parametrize(
    ("broken", "asked", "built"),
    [
        (None, None, "CPU CUDA"),
        ("CUDA", None, "CPU"),
        ("CUDA", "CPU", "CPU"),
        ("CPU", None, ""),
        ("CUDA", "CUDA", None),
        ("CPU", "CPU", None),
        ("CPU", "CUDA", None),
    ],
)
def test_a_module_that_fails_is_left_out_unless_it_was_asked_for(
    broken, asked, built, backend, monkeypatch, capsys
):
    def hook(_, settings, __):
        kinds = [k for k in ("CPU", "CUDA") if settings[f"cmake.define.GNNLAYERS_{k}"] != "OFF"]
        if broken in kinds:
            raise SystemExit(1)
        return " ".join(kinds)

    monkeypatch.setenv("GNNLAYERS_CPU", "")  # which is as if it were not set
    if asked is not None:
        monkeypatch.setenv(f"GNNLAYERS_{asked}", "ON")
    if built is None:
        with pytest.raises(SystemExit):
            backend._as_much_as_builds(hook)("wheels")
        return
    assert backend._as_much_as_builds(hook)("wheels") == built
    assert (f"without the {broken} module" in capsys.readouterr().err) == (broken is not None)


def test_the_sdist_holds_plain_files_and_its_backend(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with tarfile.open(tmp_path / build.build_sdist(str(tmp_path))) as archive:
        members = {member.name.split("/", 1)[1]: member for member in archive}
    assert [name for name, member in members.items() if not member.isfile()] == []
    assert {"build_support/backend.py", "csrc/cuda/spmm.cu"} <= set(members)
