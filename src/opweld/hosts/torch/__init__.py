"""PyTorch: each op is a dispatcher op, `torch.ops.<package>.<op>.v1`."""

from opweld.hosts.torch.caller import caller
from opweld.hosts.torch.registry import on_load, register

__all__ = ["caller", "on_load", "register"]
