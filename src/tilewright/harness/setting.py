"""The hardware and software that a benchmark's figures were taken with."""

import re
import subprocess
from contextlib import suppress
from importlib import metadata
from typing import Any

from tilewright import __version__
from tilewright.cuda import driver, nvrtc
from tilewright.harness.gpu import native_target, sixteen_bit_type

_QUERY = "nvidia-smi", "--query-gpu=uuid,driver_version,power.limit", "--format=csv,noheader"


def setting_of(torch: Any) -> dict[str, Any]:
    """What cannot be found out is left out."""
    device = driver.device(torch.cuda.current_device())
    setting = {
        "gpu": device.name,
        "sms": device.sms,
        "target": native_target(torch).name,
        "dtype": sixteen_bit_type(torch),
        **_from_nvidia_smi(str(torch.cuda.get_device_properties().uuid)),
        "driver_cuda": "{}.{}".format(*driver.version()),
        "nvrtc": "{}.{}".format(*nvrtc.version()),
        "tilewright": __version__,
        "torch": str(torch.__version__),
    }
    with suppress(RuntimeError):  # another cuDNN than torch's own may be on the path
        if cudnn := torch.backends.cudnn.version():
            setting["cudnn"] = f"{cudnn // 10000}.{cudnn % 10000 // 100}"
    for package in ("triton", "fla-core", "flashinfer-python", "humming-kernels", "liger-kernel"):
        with suppress(metadata.PackageNotFoundError):
            setting[package] = metadata.version(package)
    return setting


def _from_nvidia_smi(uuid: str) -> dict[str, str]:
    """CUDA's own calls tell neither the driver's release nor the power limit."""
    try:
        listing = subprocess.run(_QUERY, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    found = {}
    for name, release, limit in re.findall(r"^(.*), (.*), (.*)$", listing, re.MULTILINE):
        found["driver"] = release
        if name.endswith(uuid) and limit.endswith(" W"):
            found["power_limit"] = limit
    return found
