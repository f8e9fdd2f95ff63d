"""Choosing the device and the precision, and tuning a command's process for them."""

import ctypes
import logging
import os
import platform
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
lazy import transformers

from xnli_tta.errors import InputError

log = logging.getLogger(__name__)

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
HALF_DTYPES = (torch.bfloat16, torch.float16)
INSTALL_HINT = "from https://pytorch.org/get-started/locally/, or pass --trainer.accelerator cpu"


def prepare_process() -> None:
    """Suppress irrelevant library warnings, and tune the allocators. Only commands call this."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", ".*torch.jit.script")
    # oneDNN caches kernels and buffers for up to 1,024 shapes, which takes gigabytes when batch lengths vary.
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns every large tensor to the kernel, and faults it in again for the next batch.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
        libc.mallopt(M_TOP_PAD, 64 << 20)


def choose_device_type(accelerator: Any = "auto") -> str:
    """Return cpu, cuda or mps for a Trainer's `accelerator` or a torch device type. Reject an unsupported GPU."""
    if accelerator in ("cpu", "mps"):
        return accelerator
    if torch.cuda.is_available():
        require_supported_gpu()
        return "cuda"
    if torch.cuda.device_count():  # counted through NVML, which works with any driver
        message = (
            f"The NVIDIA driver cannot run torch {torch.__version__}, which needs CUDA {torch.version.cuda}. "
            f"Update the driver, install torch's CUDA 12.6 build (cu126) {INSTALL_HINT}."
        )
        if accelerator in ("cuda", "gpu"):
            raise InputError(message)
        log.warning("%s Using the CPU.", message)
    return "mps" if torch.backends.mps.is_available() else "cpu"


def require_supported_gpu() -> None:
    architectures = torch.cuda.get_arch_list()
    if torch.version.hip or not architectures:
        return
    major, minor = torch.cuda.get_device_capability()
    capability = 10 * major + minor
    # A binary (sm_86) runs within its major version, and PTX (compute_86) on any later GPU.
    for architecture in architectures:
        code_type, _, version = architecture.rstrip("af").partition("_")
        if int(version) <= capability and (code_type == "compute" or int(version) // 10 == major):
            return
    build_name = "CUDA 12.6 build (cu126)" if capability <= 90 else "newest CUDA build"
    raise InputError(
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()} (sm_{capability}), only for "
        f"{', '.join(architectures)}. Install torch's {build_name} {INSTALL_HINT}."
    )


def has_native_bfloat16(device_type: str) -> bool:
    """Return True if `device_type` supports bfloat16 in hardware. Emulation is slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    has_instructions = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    is_enabled = torch.backends.cpu.get_cpu_capability() == "AVX512"  # ATEN_CPU_CAPABILITY can disable them
    return bool(device_type == "cpu" and has_instructions and is_enabled)


def choose_precision(device_type: str, training: bool) -> str:
    """Return the default precision, by Lightning's name.

    A GPU scores in float16, which is as fast as bfloat16 and has three more bits. Overflows are rescored in float32.
    """
    if device_type == "cuda" and not training:
        return "16-mixed"
    if has_native_bfloat16(device_type):
        return "bf16-mixed"
    return "16-mixed" if device_type == "cuda" else "32-true"


def get_compute_dtype(precision: str) -> torch.dtype:
    dtypes = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}
    return dtypes.get(str(precision).partition("-")[0], torch.float32)


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu (threads: {torch.get_num_threads()})" if device.type == "cpu" else str(device)


def disable_cudnn_attention(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context without cuDNN attention, which builds a plan for each of the hundreds of batch shapes."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def move_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `tensor` to `device`. A CUDA copy uses pinned memory, so that it does not block on queued kernels."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
