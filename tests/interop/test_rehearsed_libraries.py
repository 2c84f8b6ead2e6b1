"""A rehearsal is silent on correct use of real libraries, and their results are the CPU's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import run

PREAMBLE = "import sys, torch\ndevice = sys.argv[1]\ntorch.manual_seed(0)\n"
PROGRAMS = {
    "transformers": """
from transformers import AutoModelForCausalLM, AutoTokenizer
name = "distilbert/distilgpt2"
model = AutoModelForCausalLM.from_pretrained(name).to(device)
prompt = AutoTokenizer.from_pretrained(name)("The harbour", return_tensors="pt").to(device)
model.generate(**prompt, max_new_tokens=4, do_sample=True, top_p=0.9)
result = model.generate(**prompt, max_new_tokens=6, num_beams=2)
""",
    "lightning": """
import lightning
class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
    def training_step(self, batch, _):
        assert batch.device.type == device
        loss = self.net(batch).square().mean()
        self.log("loss", loss, on_epoch=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
model, data = Regression(), torch.utils.data.DataLoader(torch.rand(16, 4), batch_size=8)
lightning.Trainer(accelerator=device, max_epochs=2, logger=False).fit(model, data)
result = model.net.weight
""",
    "diffusers": """
import diffusers
blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
unet = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, **blocks)
pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to(device)
made = pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np")
result = made.images[0, 0]
""",
    "ultralytics": """
import numpy, ultralytics
ultralytics.settings.update(sync=False)
image = numpy.full((64, 64, 3), 128, "uint8")
(found,) = ultralytics.YOLO("yolo11n.yaml").predict(image, device=device, imgsz=64, conf=1e-6)
assert found.boxes.conf.device.type == device
found.plot()
result = found.boxes.conf[:5]
""",
}


@pytest.mark.parametrize("library", PROGRAMS)
def test_correct_use_is_silent(library, tmp_path):
    ending = "print()\nprint(*result.flatten().tolist())"
    Path("main.py").write_text(PREAMBLE + PROGRAMS[library] + ending)
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
    env = os.environ | offline | {"YOLO_CONFIG_DIR": str(tmp_path)}
    done = run("rehearse", "main.py", "mps", env=env)
    assert done.returncode == 0 and "No fault found" in done.stderr, done.stderr
    plain = subprocess.check_output([sys.executable, "main.py", "cpu"], env=env, text=True)
    got, wanted = ([*map(float, text.splitlines()[-1].split())] for text in (done.stdout, plain))
    assert got and got == pytest.approx(wanted, abs=1e-5)


def test_each_mistake_is_one_finding_on_the_programs_line():
    Path("main.py").write_text("""import torch, bitsandbytes, transformers
bitsandbytes.nn.Linear4bit(64, 64).to("mps")(torch.ones(1, 64, device="mps"))
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
transformers.LlamaForCausalLM(config).save_pretrained("small")
load = transformers.AutoModelForCausalLM.from_pretrained
load("small", device_map="cuda")
load("small", device_map="mps")(torch.tensor([[1, 2]], device="mps"))
load("small", attn_implementation="flash_attention_2")
""")
    done = run("rehearse", "--report", "r.json", "main.py")
    findings = json.loads(Path("r.json").read_text())["findings"]
    places = [(Path(each["file"]).name, each["line"]) for each in findings]
    assert places == [("main.py", 7), ("main.py", 9)], done.stderr
