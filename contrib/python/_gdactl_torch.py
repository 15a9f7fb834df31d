"""Gives PyTorch the name of the backend "gdactl".

Every `import torch` calls this, since PyTorch 2.11 has no other way to find a backend. It stands
outside the package, so that only a program that uses the backend loads the C libraries.
"""


def create(*arguments: object) -> object:
    from gdactl.distributed import create_group

    return create_group(*arguments)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and not hasattr(dist.Backend, "GDACTL"):
        dist.Backend.register_backend("gdactl", create, extended_api=True, devices=["cpu", "cuda"])
