import pytest
import torch

from nbt import NbtError
from nbt.runtime.device import select_device


def test_select_device_rejects_an_absent_device():
    with pytest.raises(NbtError, match="cuda:99"):
        select_device("cuda:99")


def test_select_device_falls_back_from_an_unusable_gpu_under_auto_only(monkeypatch, caplog):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nfurther advice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    assert select_device("auto") == torch.device("cpu")
    assert "no kernel image" in caplog.text
    with pytest.raises(NbtError, match=r"no kernel image is available\)"):
        select_device("cuda")
