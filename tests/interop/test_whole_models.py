"""Each library loads a whole converted model by the line that is printed, with the same results."""

import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from support import pasted, save, weights_in
from torch.testing import assert_close

import ckptconv

TOKENS = torch.tensor([[3, 1, 4, 1, 5]])
SIZE = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZE |= {"num_attention_heads": 2, "initializer_range": 0.2}


def with_cuda_tags():
    return mock.patch("torch.serialization.location_tag", return_value="cuda:0")


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZE)).eval()


def save_as_bin(model, folder):
    model.save_pretrained(folder)
    Path(folder, "model.safetensors").unlink()
    save(model.state_dict(), Path(folder, "pytorch_model.bin"), "cuda:0")


def test_a_language_model_from_the_hub():
    name = "distilbert/distilgpt2"
    assert ckptconv.check(f"hf://{name}").ready
    model = pasted(f"hf://{name}", "--dtype", "bf16")
    source = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    assert model.dtype == torch.bfloat16
    assert_close(model(TOKENS).logits, source(TOKENS).logits)
    assert transformers.AutoTokenizer.from_pretrained("distilgpt2.mps")("a").input_ids == [64]


def test_a_sentence_model_from_the_hub_with_a_dense_layer_added():
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["Owls hunt at night.", "It rains."]
    source = SentenceTransformer(name, device="cpu")
    assert_close(pasted(f"hf://{name}").encode(texts), source.encode(texts))
    expected = source.append(Dense(384, 8)).encode(texts)
    with with_cuda_tags():
        source.double().save("dense", safe_serialization=False, create_model_card=False)
    assert_close(pasted("dense", "-o", "out", "--format", "safetensors").encode(texts), expected)


def test_timm_from_the_hub():
    import timm

    name, image = "timm/resnet18.a1_in1k", torch.randn(1, 3, 64, 64)
    source = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    assert_close(pasted(f"hf://{name}", "--format", "pt").eval()(image), source(image))


@pytest.mark.parametrize("flags", [[], ["--variant", "ema"], ["--max-shard-size", "20KB"]])
def test_a_diffusers_pipeline(flags):
    import diffusers

    def picture(pipeline):
        return pipeline(
            num_inference_steps=2, output_type="np", generator=torch.manual_seed(1)
        ).images

    expected = {}
    for variant in (None, "ema"):
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        unet = diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, **blocks)
        pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
        expected[variant] = picture(pipeline)
        with with_cuda_tags():
            pipeline.to(torch.float64).save_pretrained("pipe", False, variant)
    result = picture(pasted("pipe", "-o", "out", *flags))
    assert_close(result, expected["ema" if "ema" in flags else None])


def test_a_peft_adapter():
    import peft

    llama().save_pretrained("base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config)
    expected = model(TOKENS).logits
    with with_cuda_tags():
        model.double().save_pretrained("lora", safe_serialization=False)
    assert_close(pasted("lora", "-o", "out", "--format", "safetensors")(TOKENS).logits, expected)
    assert {t.dtype for t in weights_in("out/adapter_model.safetensors").values()} == {
        torch.float32
    }


def test_a_trainer_resumes():
    def trained(model, folder, start=None):
        arguments = transformers.TrainingArguments(
            folder, max_steps=6, save_steps=3, learning_rate=0.01, use_cpu=True, report_to=[]
        )
        data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 8
        transformers.Trainer(model, arguments, train_dataset=data).train(start)
        return model.float().state_dict()

    expected = trained(llama().double(), "run")
    model = pasted("run/checkpoint-3", "-o", "out", "--format", "safetensors")
    assert_close(trained(model, "resumed", "out"), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("algorithm", ["PPO", "A2C", "SAC"])
def test_a_stable_baselines3_agent(algorithm):
    import stable_baselines3

    agent = getattr(stable_baselines3, algorithm)("MlpPolicy", "Pendulum-v1", device="cpu")
    seen = np.float32([[1, 0, 0.5], [0, 1, -2]])
    expected = agent.predict(seen, deterministic=True)[0]
    agent.policy.double()
    with with_cuda_tags():
        agent.save("agent.zip")
    assert_close(pasted("agent.zip").predict(seen, deterministic=True)[0], expected)


def test_tabnet():
    from pytorch_tabnet.tab_model import TabNetRegressor

    rows, model = np.random.default_rng(0).random((32, 4), "f4"), TabNetRegressor(verbose=0)
    model.fit(rows, rows[:, :1], max_epochs=1, batch_size=16, virtual_batch_size=8)
    expected = model.predict(rows)
    model.network.double()
    with with_cuda_tags():
        model.save_model("net")
    loaded = TabNetRegressor()
    loaded.load_model(ckptconv.convert("net.zip", "net.mps.zip").output)
    assert_close(loaded.predict(rows), expected)


def test_skorch():
    import skorch

    rows = torch.randn(20, 3)
    net = skorch.NeuralNetRegressor(torch.nn.Linear(3, 1), max_epochs=2, verbose=0)
    expected = net.fit(rows, rows[:, :1]).predict(rows)
    net.module_.double()
    with with_cuda_tags():
        Path("net.pkl").write_bytes(pickle.dumps(net))
    assert_close(pasted("net.pkl").predict(rows), expected)


def test_mlx_lm_takes_gemma_with_its_tied_weight_once():
    import mlx.core as mx
    from mlx_lm.utils import load_model

    config = transformers.GemmaConfig(**SIZE, num_key_value_heads=2, head_dim=8, hidden_act="gelu")
    model = transformers.GemmaForCausalLM(config).eval()
    expected = model(TOKENS).logits
    save_as_bin(model.double(), "model")
    ckptconv.convert("model", "out", format="safetensors", tied="once")
    logits = load_model(Path("out"))[0](mx.array(TOKENS.tolist()))
    assert_close(torch.tensor(logits.tolist()), expected, atol=1e-3, rtol=1e-3)


def test_mlx_takes_renamed_keys():
    import mlx.core as mx
    import mlx.nn

    model, x = torch.nn.Sequential(torch.nn.Linear(3, 2)), torch.randn(4, 3)
    expected = model(x)
    ckptconv.convert(save(model.double(), "in.pt"), "out.safetensors", rename="*=layers.*")
    loaded = mlx.nn.Sequential(mlx.nn.Linear(3, 2)).load_weights("out.safetensors")
    assert_close(torch.tensor(loaded(mx.array(x.tolist())).tolist()), expected)
