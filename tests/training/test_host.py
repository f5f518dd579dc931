"""What the trainer makes of each kind of device."""

import pytest
import torch

from sba_core.training.host import compute_dtype, is_out_of_memory


@pytest.mark.parametrize(
    ("device", "question"),
    [
        ("cuda", "torch.cuda.is_bf16_supported"),
        ("mps", "torch.backends.mps.is_macos_or_newer"),
        ("xpu", "torch.xpu.is_bf16_supported"),
    ],
)
@pytest.mark.parametrize("has_bf16", [True, False])
def test_auto_is_16_bits_on_every_card(device, question, has_bf16, monkeypatch):
    monkeypatch.setattr(question, lambda *_, **__: has_bf16)
    expected = torch.bfloat16 if has_bf16 else torch.float16
    assert compute_dtype("auto", torch.device(device)) == expected
    assert compute_dtype("fp32", torch.device(device)) == torch.float32


def test_auto_is_fp32_on_the_cpu():
    assert compute_dtype("auto", torch.device("cpu")) == torch.float32


def test_the_cpus_own_refusal_is_out_of_memory():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("Allocation on device"), True),
        (MemoryError(), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), True),
        (RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)"), True),
        (RuntimeError("UR backend returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (ValueError("out of memory.png can't be read"), False),
        (KeyboardInterrupt(), False),
    ],
)
def test_out_of_memory_is_known_in_each_devices_words(error, expected):
    assert is_out_of_memory(error) == expected
