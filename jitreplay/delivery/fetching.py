"""Bring all of a call's tensors from a device to the host in one transfer."""

import sys
from collections import defaultdict
from typing import Any

from jitreplay.utils import nests

_MOST_JOINED = 2**26  # bytes; past this, the copy that joins them costs more than the transfers that it saves


def is_remote(value: Any) -> bool:
    return getattr(value, "is_cpu", True) is False


def to_host(*arguments: Any) -> tuple[Any, ...]:
    """The arguments, which may be nests, with their tensors on the CPU wherever several share a device."""
    torch = sys.modules.get("torch")
    if torch is None:
        return arguments
    found: dict[Any, dict[int, Any]] = defaultdict(dict)
    _find(arguments, 0, found, torch)
    fetched: dict[int, Any] = {}
    for tensors in found.values():
        if len(tensors) > 1 and sum(each.numel() * each.element_size() for each in tensors.values()) <= _MOST_JOINED:
            fetched |= _fetch(list(tensors.values()), torch)
    return _replace(arguments, 0, fetched) if fetched else arguments


def _find(node: Any, depth: int, found: dict[Any, dict[int, Any]], torch: Any) -> None:
    for _, child in nests.children(node):
        if isinstance(child, torch.Tensor):
            if (
                not (child.is_cpu or child.is_meta or child.is_nested or child.is_quantized)
                and child.layout is torch.strided
            ):
                found[child.device][id(child)] = child
        elif not hasattr(child, "dtype") and nests.is_container(child) and depth <= nests.MAX_DEPTH:
            _find(child, depth + 1, found, torch)


def _replace(node: Any, depth: int, fetched: dict[int, Any]) -> Any:
    if not nests.is_container(node) or depth > nests.MAX_DEPTH + 1:
        return fetched.get(id(node), node)
    return nests.like(node, [_replace(child, depth + 1, fetched) for _, child in nests.children(node)])


def _fetch(tensors: list[Any], torch: Any) -> dict[int, Any]:
    tensors.sort(key=lambda tensor: -tensor.element_size())  # so that each stays aligned
    flat = (tensor.detach().resolve_conj().resolve_neg().reshape(-1) for tensor in tensors)
    dense = (each if each.stride(0) == 1 else each.clone(memory_format=torch.contiguous_format) for each in flat)
    joined = torch.cat([each.view(torch.uint8) for each in dense])
    try:
        host = torch.empty(len(joined), dtype=torch.uint8, device="cpu", pin_memory=True) if joined.is_cuda else None
    except RuntimeError:  # no more pages can be locked
        host = None
    host = joined.cpu() if host is None else host.copy_(joined)
    pieces = zip(tensors, host.split([tensor.numel() * tensor.element_size() for tensor in tensors]), strict=True)
    return {id(tensor): piece.view(tensor.dtype).view(tensor.shape) for tensor, piece in pieces}
