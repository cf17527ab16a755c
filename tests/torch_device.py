"""The torch back end on torch's CPU tensors and the double's streams."""

import contextlib

import torch

from trtcheck.runtimes.device.gpu import Device
from trtcheck.runtimes.device.with_torch import TorchDevice


class HostTorchDevice(TorchDevice):
    place = torch.device("cpu")
    new_stream, callers_stream = Device.new_stream, Device.callers_stream

    def _on(self, stream):
        return contextlib.nullcontext()

    def _hand_over(self, block):
        pass
