"""The base class of the torch modules that the inference backends run."""

from torch import nn


class FrozenNetwork(nn.Module):
    """A module that maps uint8 pixels [B, H, W, 3] to a tuple of tensors, and says which layers may run in int8.

    Args:
        float_layers: linear layers whose name contains one of these strings are never quantized.
        convolutional_layers: ReLUs whose name contains one of these strings feed int8 convolutions.
        smoothing_exponent: as in SmoothQuant. At 0 all input channels of a linear layer share one quantization step;
            at 1 each has its own, and the weights absorb the spread.
    """

    def __init__(
        self,
        float_layers: tuple[str, ...] = (),
        convolutional_layers: tuple[str, ...] = (),
        smoothing_exponent: float = 0.25,
    ) -> None:
        super().__init__()
        self.float_layers = float_layers
        self.convolutional_layers = convolutional_layers
        self.smoothing_exponent = smoothing_exponent
