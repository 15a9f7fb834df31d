"""Gives PyTorch the name of the backend "gdactl".

Every `import torch` calls this, since PyTorch 2.11 has no other way to find a backend. It stands
outside the package, so that only a program that uses the backend loads the C libraries.
"""

from typing import Any


def create(*arguments: object) -> object:
    from gdactl.distributed import create_group

    return create_group(*arguments)


class Plugins(dict[str, object]):
    """Before 2.14, PyTorch gives a group such as "cpu:gloo" no default backend if this table has
    keys. Installing gdactl must not change other programs."""

    def keys(self) -> Any:
        return [name for name in self if name != "GDACTL"]


def register() -> None:
    import torch
    import torch.distributed as dist

    if dist.is_available() and not hasattr(dist.Backend, "GDACTL"):
        if torch.__version__ < "2.14":
            dist.Backend._plugins = Plugins(dist.Backend._plugins)
        dist.Backend.register_backend("gdactl", create, extended_api=True, devices=["cpu", "cuda"])
