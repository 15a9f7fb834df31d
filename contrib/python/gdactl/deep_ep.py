"""Classes with the interfaces of DeepEP's Buffer and ElasticBuffer. See docs/experts.md.

Options that tune DeepEP's own queues and buffers are taken, and have no effect.
"""

import sys

import torch

from ._deep_ep_base import EventHandle, EventOverlap
from ._deep_ep_buffer import Buffer, Config
from ._deep_ep_elastic import ElasticBuffer, EPHandle

__all__ = ["Buffer", "Config", "EPHandle", "ElasticBuffer", "EventHandle", "EventOverlap"]
__all__ += ["install", "topk_idx_t"]

topk_idx_t = torch.int64


def install() -> None:
    """Makes `import deep_ep` give this module."""
    sys.modules["deep_ep"] = sys.modules["deep_ep.utils"] = sys.modules[__name__]
