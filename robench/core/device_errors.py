"""Recognising out-of-memory and other device errors. torch raises most as RuntimeError, so their text is matched."""

import re

OUT_OF_MEMORY = re.compile(
    "|".join(
        [
            "can't allocate memory",  # the CPU
            "out of memory",  # the CUDA driver, and MPS
            r"CU[A-Z]+_\w*ALLOC\w*_FAILED",  # cuBLAS, cuDNN and cuFFT, which bypass torch's allocator
            "CUBLAS_STATUS_NOT_INITIALIZED",  # no room for its handle
            "[Uu]nable to find (an engine|a valid cuDNN algorithm)",  # no room for any convolution's workspace
        ]
    )
)
DEVICE_FAULT = re.compile(
    "|".join(
        [
            "same device",
            r"Input type \(torch\.(cuda\.)?(\w+)\) and weight type \(torch\.(cuda\.)?\2\)",  # conv on two devices
            "CUDA error",
            r"CU[A-Z]+_STATUS_",
            "cudnn RNN backward",
            "from the '(CUDA|MPS)' backend",  # an operation that has no kernel there
        ]
    )
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the work that raised `error` might succeed on fewer images."""
    if type(error).__name__ in ("OutOfMemoryError", "MemoryError"):
        return True
    return isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY.search(str(error)))


def is_device_fault(error: BaseException) -> bool:
    """Whether the same work might succeed on a CPU. Such an error does not mean that a model has no gradient."""
    return is_out_of_memory(error) or bool(DEVICE_FAULT.search(str(error.__cause__ or error)))
