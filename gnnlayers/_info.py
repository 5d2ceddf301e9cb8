"""What `gnnlayers info` prints."""

import os
import platform
from importlib import metadata

import torch

import gnnlayers
from gnnlayers._backend import describe_builds, why_unserved


def versions() -> dict[str, str]:
    found = {"gnnlayers": gnnlayers.__version__, "python": platform.python_version()}
    found["torch"] = str(torch.__version__)
    for package in ("torch-geometric", "lightning"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def _service(device: torch.device) -> str:
    reason = why_unserved(device)
    return "compiled kernels" if reason is None else f"PyG's code and plain torch, because {reason}"


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        return "this torch has no CUDA; for an NVIDIA GPU, install a build of torch that has"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU; unset it"
    return f"torch finds no GPU; one needs an NVIDIA driver for CUDA {torch.version.cuda}"


def report() -> str:
    rows = versions() | describe_builds()
    rows["cpu"] = _service(torch.device("cpu"))
    if not torch.cuda.is_available():
        rows["cuda"] = f"not served: {_why_no_gpu()}"
    for index in range(torch.cuda.device_count()):
        service = _service(torch.device("cuda", index))
        rows[f"cuda:{index}"] = f"{service} ({torch.cuda.get_device_name(index)})"
    other = torch.accelerator.current_accelerator(check_available=True)
    if other is not None and other.type != "cuda":
        rows[other.type] = _service(other)
    width = max(map(len, rows))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows.items())
