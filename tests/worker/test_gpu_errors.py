import pytest

from dasktrain.protocol.gpu_errors import ABOUT_A_GPU, FROM_A_GPU, OUT_OF_MEMORY


@pytest.mark.parametrize(
    "line",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA driver error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "ncclUnhandledCudaError: Call to CUDA function failed. Cuda failure 2 'out of memory'",
        "Cuda failure 'out of memory'",
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":830',
        "cuda runtime error (2) : out of memory",
        "HIP out of memory. Tried to allocate 2.00 GiB",
    ],
)
def test_each_library_has_its_own_words_for_a_full_gpu(line):
    assert all(each.search(line) for each in (OUT_OF_MEMORY, FROM_A_GPU, ABOUT_A_GPU))


@pytest.mark.parametrize(
    "line",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        "Triton Error [CUDA]: an illegal memory access was encountered",
        "training on cuda:0; sqlite3.OperationalError: out of memory",
        "NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_() INTERNAL ASSERT FAILED",
    ],
)
def test_other_errors_are_no_full_gpu(line):
    assert not OUT_OF_MEMORY.search(line)
