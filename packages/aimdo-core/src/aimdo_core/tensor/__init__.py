"""A weight as a tensor that is valid wherever it is read."""

from . import dispatch as dispatch  # which gives the class its __torch_dispatch__
