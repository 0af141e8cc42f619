"""Copies between host and device that do not wait for kernels queued later."""

import torch
from torch import Tensor


class HostCopy:
    """A copy of `tensor` to the host. On CUDA it is asynchronous."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach().to("cpu", non_blocking=tensor.is_cuda)
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait_for_tensor(self) -> Tensor:
        if self._event:
            self._event.synchronize()
        return self._tensor
