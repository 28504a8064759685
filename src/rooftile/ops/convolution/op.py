"""`causal_conv1d`. It saves only its arguments, and backward computes the sums before the activation again."""

from torch import Tensor

from rooftile.ops.convolution import reference


def convolve(input: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, positions: Tensor | None) -> Tensor:
    """`causal_conv1d` on checked arguments, in the input's dtype whatever autocast says.

    Args:
        positions: (batch, length), in int32. Each counts the tokens of its own document that come before a token, with
            the rows end to end, and may be clamped at `taps - 1` or more. A token with a negative one gives zeros.
            With None, each row is one document.
    """
    return reference.convolve(input, weight, bias, silu, positions)
