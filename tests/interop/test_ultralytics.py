"""A YOLO checkpoint, converted where Ultralytics cannot be imported, predicts the same."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from support import assert_bits, load, save

WITHOUT_ULTRALYTICS = """
import runpy, sys
sys.modules["ultralytics"] = None  # importing it now raises
runpy.run_module("ckptconv", run_name="__main__")
"""


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    """Imported offline, with telemetry off, and away from the user's own settings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("settings")))
        patch.setenv("YOLO_OFFLINE", "true")
        patch.setenv("YOLO_AUTOINSTALL", "false")
        import ultralytics

        ultralytics.settings.update(sync=False)
        assert not ultralytics.utils.ONLINE
        yield ultralytics


def trainer_checkpoint(ultralytics, images):
    model = ultralytics.YOLO("yolo11n.yaml").model
    for module in model.modules():  # without real statistics, every image gives one answer
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(images)
    model.class_weights = torch.rand(80, dtype=torch.float64)
    model.args = ultralytics.cfg.get_cfg()
    return {
        "epoch": 2,
        "best_fitness": 0.25,
        "model": None,
        "ema": copy.deepcopy(model).eval().half(),
        "updates": 30,
        "optimizer": torch.optim.SGD(model.parameters(), 0.01).state_dict(),
        "train_args": vars(model.args),
        "version": ultralytics.__version__,
    }


def convert(*arguments):
    command = [sys.executable, "-c", WITHOUT_ULTRALYTICS, "convert", "--json", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result
    return json.loads(result.stdout)


@pytest.mark.parametrize("flags", [["--verify"], ["--register-buffers", "--drop", "optimizer"]])
def test_predictions_are_unchanged(ultralytics, flags):
    images = torch.rand(4, 3, 128, 128)
    checkpoint = trainer_checkpoint(ultralytics, images)
    save(checkpoint, "reference.pt")
    save(checkpoint, "best.pt", device="cuda:0")

    report = convert("best.pt", *flags)
    assert [c["path"] for c in report["changes"] if c["kind"] == "dtype"] == ["ema.class_weights"]
    assert "ultralytics.nn.tasks.DetectionModel" in report["imports"]
    converted = load("best.mps.pt")["ema"]
    assert_bits(converted.class_weights, checkpoint["ema"].class_weights.float())

    def boxes(path):
        results = ultralytics.YOLO(path).predict(images, conf=1e-4, device="cpu", verbose=False)
        return [result.boxes.data for result in results]

    expected = boxes("reference.pt")
    assert all(map(len, expected))
    assert not torch.equal(expected[0], expected[1])
    for actual, wanted in zip(boxes("best.mps.pt"), expected, strict=True):
        assert_bits(actual, wanted)


def test_safetensors_weights_fit_a_fresh_model(ultralytics):
    from safetensors.torch import load_file

    checkpoint = trainer_checkpoint(ultralytics, torch.rand(2, 3, 64, 64))
    save(checkpoint, "best.pt", device="cuda:0")
    assert convert("best.pt", "-o", "best.safetensors")["selected"] == "ema"
    fresh = ultralytics.YOLO("yolo11n.yaml").model.half()
    fresh.load_state_dict(load_file("best.safetensors"), strict=True)
    torch.testing.assert_close(fresh.state_dict(), checkpoint["ema"].state_dict(), rtol=0, atol=0)
