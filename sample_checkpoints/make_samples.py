"""Write the sample checkpoints. They are made up: the weights are random, and are not YOLO's."""

import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
from torch import nn

HERE = Path(__file__).parent


class Model(nn.Module):
    """Pickled as `models.yolo.Model`, which ckptconv cannot import."""

    __module__ = "models.yolo"

    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Sequential(
            nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 255, 1)
        )
        self.class_weights = torch.rand(80, dtype=torch.float64)  # .half() misses this

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images)


def model_code() -> dict[str, ModuleType]:
    """What `sys.modules` needs for the YOLO-style sample to be saved or loaded."""
    yolo = ModuleType("models.yolo")
    yolo.Model = Model
    return {"models": ModuleType("models"), "models.yolo": yolo}


def save_as_if_on_cuda(value: object, name: str, **options: bool) -> None:
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
        torch.save(value, HERE / name, **options)


def main() -> None:
    torch.manual_seed(0)
    with mock.patch.dict(sys.modules, model_code()):
        wrapper = {"epoch": -1, "model": Model().half(), "ema": None, "optimizer": None}
        save_as_if_on_cuda(wrapper, "yolo_style.pt")

    tied = nn.ModuleDict({"embed": nn.Embedding(500, 16), "head": nn.Linear(16, 500)}).double()
    tied["head"].weight = tied["embed"].weight
    torch.save(tied.state_dict(), HERE / "tied_float64.pt")

    net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).double()
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(4, 8, dtype=torch.float64)).square().mean().backward()
    optimizer.step()
    training = {"epoch": 1, "state_dict": net.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(training, HERE / "training.ckpt")

    save_as_if_on_cuda(net.state_dict(), "legacy.pth", _use_new_zipfile_serialization=False)


if __name__ == "__main__":
    main()
