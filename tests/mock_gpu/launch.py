"""Run Python on a mock GPU: `python tests/mock_gpu/launch.py train.py`, or `... launch.py -m pytest tests/mock_gpu`.

It needs Linux, a C compiler and a CUDA 13 build of torch with Triton, and no driver. device.c is preloaded in place of
the CUDA runtime, the driver, cuBLAS and NCCL. Kernels do nothing, so values are garbage. All the rest is torch's real
CUDA path: dispatch and argument checks, autocast, the choice of attention kernel, strides, the caching allocator,
autograd's device thread, ProcessGroupNCCL's streams and events, and Inductor with Triton and ptxas.

MOCK_GPU_SM (90) and MOCK_GPU_COUNT (8) describe the machine.
"""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
MOCKED = re.compile(r"\b(?:__cuda|cuda|cublas|nccl|cu(?!File))[A-Z]\w+")
NVML = re.compile(r"\bnvml[A-Z]\w+")


def _package(name):
    spec = importlib.util.find_spec(name)
    if spec is None:
        sys.exit(f"The mock GPU needs a CUDA build of torch, but {name} is missing. `make test-mock-gpu` installs one.")
    return Path(spec.origin).parent


def _build(folder):
    source, library = HERE / "device.c", folder / "libcuda.so.1"
    if library.exists() and library.stat().st_mtime > source.stat().st_mtime:
        return library
    torch, triton = _package("torch"), _package("triton") / "backends/nvidia"
    folder.mkdir(exist_ok=True)
    users = [path for path in (torch / "lib").glob("*.so") if "linalg" not in path.name]
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", *users], text=True)
    names = {*MOCKED.findall(imported + (triton / "driver.c").read_text()), "cuInit"}
    names |= set(NVML.findall((torch / "include/c10/cuda/driver_api.h").read_text()))
    rest = folder / "rest.c"  # whatever device.c leaves out succeeds, and does nothing
    rest.write_text("".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in sorted(names)))
    headers = [f"-I{torch.parent / 'nvidia/cu13/include'}", f"-I{triton / 'include'}"]
    flags = ["-O1", "-w", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.check_call(["cc", *flags, *headers, source, rest, "-o", library, "-ldl"])
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        if not (folder / alias).is_symlink():
            (folder / alias).symlink_to(library.name)
    return library


if __name__ == "__main__":
    folder = Path(sys.prefix, "mock-gpu")
    environment = {
        "LD_PRELOAD": str(_build(folder)),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "KINETO_LOG_LEVEL": "6",
        # cuDNN is not mocked, and torch would prefer its attention on this GPU.
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
        # Autotuning on the mock must not reach a real cache.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment)
