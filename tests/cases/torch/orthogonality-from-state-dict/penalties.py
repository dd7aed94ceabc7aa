import torch


def orthogonality(module):
    matrices = [w for w in module.state_dict().values() if w.ndim == 2]
    return sum((w @ w.T - torch.eye(len(w))).square().sum() for w in matrices)
