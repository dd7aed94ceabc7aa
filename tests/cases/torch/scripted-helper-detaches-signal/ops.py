import torch


@torch.jit.script
def rescale(h: torch.Tensor, eps: float = 1e-5) -> torch.Tensor:
    values = h.detach()
    size = values.square().mean(-1, keepdim=True).add(eps).sqrt()
    return values / size
