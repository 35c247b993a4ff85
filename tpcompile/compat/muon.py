"""The parts of `torch.optim.Muon`."""

from collections.abc import Callable

from torch.optim import _muon

orthogonalized, adjusted_lr, stock_step = _muon._zeropower_via_newtonschulz, _muon._adjust_lr, _muon._single_tensor_muon


def replace_step(step: Callable[..., None]) -> None:
    _muon._single_tensor_muon = step
