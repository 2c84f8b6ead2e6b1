"""Training resumes in float32 from a double-precision Lightning checkpoint."""

import lightning
import torch
from support import assert_converted, load
from torch.utils.data import DataLoader, TensorDataset

import ckptconv


class Regression(lightning.LightningModule):
    def __init__(self, width=8, rate=0.02):
        super().__init__()
        self.save_hyperparameters()
        layers = torch.nn.Linear(4, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)
        self.net = torch.nn.Sequential(*layers)

    def training_step(self, batch, _):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(data, precision, epochs, resume=None):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", precision=precision, max_epochs=epochs, **quiet)
    trainer.fit(Regression(width=6), data, ckpt_path=resume)
    return trainer


def test_training_resumes_as_it_would_have_in_float64():
    x = torch.randn(32, 4)
    data = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8)
    fit(data, "64-true", 2).save_checkpoint("double.ckpt")

    report = ckptconv.convert("double.ckpt", verify=True)
    changed = {change.path for change in report.changes}
    assert {"state_dict.net.0.weight", "optimizer_states.0.state.0.exp_avg"} <= changed
    assert report.weights_only
    assert_converted(load(report.output, weights_only=True), load("double.ckpt"))
    assert Regression.load_from_checkpoint(report.output, map_location="cpu").hparams.width == 6

    expected = fit(data, "64-true", 4, "double.ckpt")
    resumed = fit(data, "32-true", 4, report.output)
    assert (resumed.global_step, resumed.current_epoch) == (16, 4)
    assert resumed.optimizers[0].param_groups[0]["lr"] == 0.02 / 16
    weights = {name: value.float() for name, value in expected.model.state_dict().items()}
    torch.testing.assert_close(dict(resumed.model.state_dict()), weights)
