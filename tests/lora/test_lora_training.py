import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import tiny
import torch
import transformers
import yaml
from support import assert_survives_sigkill, rows

import raymill
from raymill.api.indexing import index
from raymill.api.loading import load_recipe
from raymill.config.loading import read_values
from raymill.config.reference import starter
from raymill.demos import lora as demo
from raymill.models.causal.composing import Ban, NewEvent, token_texts
from raymill.recipes.lora import Lora
from raymill.sources.words import Words

GPT2 = {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 48}
BASES = {"tied": ("gpt2", GPT2), "untied": ("llama", tiny.QWEN | {"tie_word_embeddings": False})}
PROBE = "artist:metal_band drums:note:36 unheard end"
PLAIN_LIBRARIES = """
import sys, peft, torch, transformers
for run in sys.argv[2:]:
    for kind, loader in (("model", peft.AutoPeftModelForCausalLM), ("export", transformers.AutoModelForCausalLM)):
        ids = transformers.AutoTokenizer.from_pretrained(f"{run}/{kind}")(sys.argv[1], return_tensors="pt").input_ids
        torch.save(loader.from_pretrained(f"{run}/{kind}")(ids).logits.detach(), f"{run}/{kind}.pt")
assert "raymill" not in sys.modules
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    demo.write_songs(folder / "songs", 20, measures=2)
    for name, (model_type, fields) in BASES.items():
        tiny.pretrained(folder / name, model_type, fields)
    return folder


def config(folder, output, *overrides):
    values = {
        "recipe": "lora",
        "output": str(output),
        "data": {"path": str(folder / "songs"), "max_length": 48, "extend_tokenizer": True},
        "model": {"name": str(folder / "tied")},
        "train": {"epochs": 2, "batch_size": 6, "lr": 1e-2},
        "generate": {"length": 2},
        "scale": {"device": "cpu"},
    }
    return read_values(values, overrides)


def test_plain_libraries_in_a_fresh_process_give_the_live_logits(folder, tmp_path, monkeypatch):
    live, save = {}, Lora.save

    def note_logits(recipe, model, target):
        with model.unpacked() as lm, torch.no_grad():
            live[Path(recipe.config.output)] = lm(torch.tensor(model.encoder.ids([PROBE]))).logits
        save(recipe, model, target)

    monkeypatch.setattr(Lora, "save", note_logits)
    for name in BASES:
        for extended in (True, False):
            keys = f"model.name={folder / name}", f"data.extend_tokenizer={extended}", "train.max_steps=4"
            raymill.train(config(folder, run := tmp_path / f"{name}-{extended}", *keys))
            raymill.export(run)
    # An adapter is trained on, and gains the events of another genre.
    raymill.train(config(folder, tmp_path / "metal", "data.genres=metal", "train.max_steps=2"))
    raymill.train(config(folder, tmp_path / "both", f"model.init_from={tmp_path / 'metal'}", "train.max_steps=2"))
    with pytest.raises(raymill.InputError, match=r"model\.lora\.targets: the adapter in .* adapts c_attn"):
        raymill.train(config(folder, tmp_path / "x", f"model.init_from={tmp_path}/metal", "model.lora.targets=c_fc"))
    del live[tmp_path / "metal"]
    raymill.export(tmp_path / "both")
    probe = [sys.executable, "-c", PLAIN_LIBRARIES, PROBE, *live]
    assert (done := subprocess.run(probe, capture_output=True, text=True)).returncode == 0, done.stderr
    for run, logits in live.items():
        for kind in ("model", "export"):
            torch.testing.assert_close(torch.load(run / f"{kind}.pt"), logits, atol=1e-5, rtol=1e-4)


def test_a_checkpoint_holds_no_frozen_weights_and_bits_count_the_songs_bytes(folder, tmp_path):
    summary = raymill.train(config(folder, tmp_path))
    assert summary["val_loss"] < rows(tmp_path)[0]["train_loss"] - 0.5
    files = list(tmp_path.glob("checkpoints/*/*.safetensors"))
    names = {name for file in files for name in safetensors.torch.load_file(file) if "/" in name}
    assert names
    assert all(".lora_" in name or ".added" in name for name in names)
    metadata = json.loads((folder / "songs/_DadaGP_all_metadata.json").read_text())
    songs = [(folder / "songs" / path).read_text() for path, record in metadata.items() if record["validation_set"]]
    tokens, size = sum(len(song.split()) + 1 for song in songs), sum(len(song.strip()) for song in songs)
    assert summary["val_bits_per_byte"] == pytest.approx(summary["val_loss"] * tokens / math.log(2) / size)
    # Barely trained and drawing freely, it still writes only events.
    (song,) = raymill.generate(tmp_path, ["start"], ["generate.length=20", "generate.top_k=0", "generate.top_p=1"])
    assert len(song.split()) > 1
    assert set(song.split()[1:]) <= set(json.loads((folder / "songs/_DadaGP_all_tokens.json").read_text()))
    assert raymill.evaluate(tmp_path, data=folder / "songs")["val_loss"] == pytest.approx(summary["val_loss"])


def test_new_rows_start_from_the_mean_of_their_pieces_and_are_trained(folder, tmp_path):
    values = config(folder, tmp_path / "run", f"model.name={folder / 'untied'}", "train.max_steps=1")
    job, _ = index(recipe := load_recipe(values), str(tmp_path / "cache"))
    model, base = recipe.build(Path(job.corpus.assets), torch.float32), str(folder / "untied")
    pieces = transformers.AutoTokenizer.from_pretrained(base)(" wait:240").input_ids
    row = model.encoder.ids([" wait:240"])[0][0] - model.notes["added_from"]
    original = transformers.AutoModelForCausalLM.from_pretrained(base)
    for layer in ("model.embed_tokens", "lm_head"):
        added = model.lm.get_submodule(layer).added
        torch.testing.assert_close(added[row], original.get_submodule(layer).weight[pieces].mean(0))
        assert added.requires_grad


@pytest.fixture(scope="module")
def composer(folder):
    keys = "model.from_scratch=true", "train.epochs=12", "train.eval_every=999", "train.checkpoint_every=999"
    summary = raymill.train(config(folder, folder / "composer", *keys))
    assert summary["trained_parameters"] == summary["parameters"]
    return folder / "composer"


def test_a_song_goes_on_past_the_context_without_banned_instruments(composer, folder, tmp_path):
    events = (song := folder / "songs/metal/4.gp5.tokens.txt").read_text().split()[:-1]
    assert len(events) > 2 * 48
    prompt, keys = " ".join(events[:-16]), ["generate.length=60", "generate.temperature=0"]
    free, banned = (
        raymill.generate(composer, [prompt], [*keys, f"generate.ban={ban}"])[0].split("\n")
        for ban in ("[]", "drums,distorted")
    )
    assert free[: len(events) - 16] == banned[: len(events) - 16] == events[:-16]
    assert {"drums", "distorted0"} & {event.split(":")[0] for event in free[len(events) - 16 :]}
    assert len(banned) > len(events) - 16
    assert not [event for event in banned[len(events) - 16 :] if event.startswith(("drums", "distorted"))]
    raymill.generate(composer, [str(song)], keys, output=tmp_path / "song.txt")
    assert (tmp_path / "song.txt").read_text().split()[: len(events)] == events
    assert raymill.generate(composer)[0].startswith("artist:blues_band\ndowntune:0\n")


def test_a_ban_holds_however_a_name_is_spelled(folder):
    words = Words((folder / "tied/tokenizer.json").read_text())
    ban = Ban(words, token_texts(words), ["drums", "bass"])

    def banned(text):
        scores = ban(torch.tensor(words.opening([text])), torch.zeros(1, 300))
        return words.backend.decode(scores[0].isinf().nonzero().flatten().tolist())

    assert [banned(text) for text in ("wait:240 drum", "a bas", "a dru", "nfx:eardrum", "a ")] == ["s", "s", "", "", ""]


def test_added_runs_of_white_space_are_not_taken_for_events(folder):
    words = Words((folder / "tied/tokenizer.json").read_text())
    words.backend.add_tokens(["  ", "\n\n"])
    rule = NewEvent(words, token_texts(words), 256)
    first, second = (rule(torch.zeros(1, 1), torch.zeros(1, 300))[0].isfinite() for _ in range(2))
    assert first[words.opening([" "])[0]].all()
    assert not first[words.opening(["a"])[0]].any()
    assert second.all()


def test_an_adapter_names_the_commit_of_a_hub_model_and_of_no_other(folder, tmp_path, monkeypatch):
    cached, commit = tmp_path / "hub/models--tiny--base", "c0" * 20
    shutil.copytree(folder / "tied", cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def trained(name, *keys):
        raymill.train(config(folder, tmp_path / name, "train.max_steps=1", *keys))
        return tmp_path / name / "model"

    hub, whole = trained("adapter", "model.name=tiny/base"), trained("whole", "model.name=tiny/base", "model.lora=null")
    adapters = hub, trained("on", f"model.init_from={hub}"), trained("local", f"model.name={whole}")
    revisions = [json.loads((adapter / "adapter_config.json").read_text())["revision"] for adapter in adapters]
    assert revisions == [commit, commit, None]


def test_all_linear_is_refused_on_an_adapter_that_has_fewer_layers(folder, tmp_path):
    every, one_step = "model.lora.targets=all-linear", "train.max_steps=1"
    raymill.train(config(folder, tmp_path / "few", one_step))
    with pytest.raises(raymill.InputError, match=r"model\.lora\.targets: the adapter in .* adapts c_attn"):
        raymill.train(config(folder, tmp_path / "refused", every, f"model.init_from={tmp_path}/few"))
    first = raymill.train(config(folder, tmp_path / "all", every, one_step))
    second = raymill.train(config(folder, tmp_path / "on", every, one_step, f"model.init_from={tmp_path}/all"))
    assert second["trained_parameters"] == first["trained_parameters"]


def test_the_starter_config_leaves_the_rate_to_follow_the_adapter():
    values = yaml.safe_load(starter("lora", Lora.schema))
    assert [load_recipe(values, keys).config.train.lr for keys in ([], ["model.lora=null"])] == [1e-3, 2e-5]


def test_defaults(folder):
    plain = {"recipe": "lora", "output": "run", "data": {"path": "songs"}}
    adapter, whole, given = (
        load_recipe(plain, keys).config for keys in ([], ["model.lora=null"], ["model.lora=null", "train.lr=1e-4"])
    )
    assert (adapter.model.lora.r, adapter.model.lora.alpha, adapter.model.lora.dropout) == (8, 32, 0.1)
    assert (whole.train.lr, given.train.lr) == (2e-5, 1e-4)
    assert load_recipe(Path(__file__).parents[2] / "ray_jobs/lora-dadagp.yaml").config.model.lora


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.lora.targets=[c_attn, q_proj]", "model.lora.targets: no layer named 'q_proj'.* c_attn"),
        ("generate.ban=guitar", "generate.ban.0: should be 'bass'"),
    ],
)
def test_a_bad_setting_is_named(override, message, folder, tmp_path):
    with pytest.raises(raymill.InputError, match=message):
        raymill.train(config(folder, tmp_path, override))


def test_sigkill(folder, tmp_path):
    assert_survives_sigkill(config(folder, tmp_path), tmp_path)


def test_an_adapter_is_not_taken_for_a_run_that_trained_all_weights(folder, tmp_path):
    values = {"recipe": "lora", "output": str(tmp_path), "data": {"path": str(folder / "songs"), "max_length": 32}}
    keys = [f"model.name={folder / 'tied'}", "train.max_steps=1", "train.batch_size=2", "train.lr=1e-3"]
    raymill.train(values, [*keys, "model.lora=null", "generate.length=1"])
    with pytest.raises(raymill.InputError, match=r"model\.lora\.r was null and is now 8"):
        raymill.train(values, keys)
