"""A tiny run of each recipe, without dropout, on examples of uneven lengths."""

from pydoc_data.topics import topics

import tiny
from distill.conftest import DataSets
from seq2seq import made

from raymill.config.loading import read_values
from raymill.demos import lora as demo

RECIPES = ("multipack", "distill", "lora", "seq2seq", "gpt")
GPT2 = {"n_embd": 32, "n_head": 2, "n_layer": 3, "n_positions": 48, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}


def _values(recipe, folder):
    if recipe == "multipack":
        base, data = tiny.pretrained(folder / "base"), tiny.speech_corpus(folder / "data", train=200)
        return tiny.config(data, "", f"model.name={base}", "train.batch_size=3")
    if recipe == "distill":
        sets = DataSets(folder)
        return sets.config(sets.shards(sets.rows(90, longest=20)), train={"batch_size": 15, "patience": None})
    if recipe == "lora":
        data = {"path": str(demo.write_songs(folder / "data", 20, measures=2)), "max_length": 48}
        model = {"name": str(tiny.pretrained(folder / "base", "gpt2", GPT2)), "lora": {"dropout": 0}}
        return {"data": data | {"extend_tokenizer": True}, "model": model, "generate": {"length": 2}}
    if recipe == "seq2seq":
        records = made.write(folder / "data.tfrecord", map(made.record, range(110)))
        return made.config(records, "", train={"batch_size": 24})
    (folder / "text.txt").write_text(topics["compound"][:6000], encoding="utf-8")
    data = {"path": str(folder / "text.txt"), "max_length": 20, "merges": 50}
    return {"data": data, "model": {"hidden": 32, "heads": 2, "layers": 2}, "generate": {"length": 2}}


def config(recipe, folder, *overrides):
    values = _values(recipe, folder) | {"recipe": recipe, "output": str(folder / "run")}
    shared = "train.max_steps=12", "train.eval_every=6", "train.lr=2e-3", "scale.device=cpu", "scale.engine=auto"
    return read_values(values, [*shared, *overrides])
