"""For each page of the manual: writes what its commands read, and gives keys that shorten them and what they leave."""

import shutil
from pydoc_data.topics import topics
from zipfile import ZipFile

import encoders
import regression
import tiny
import tiny_codecs
from support import write_config

import raymill
from raymill.demos import distill as distill_demo
from raymill.demos import lora as lora_demo
from raymill.demos import seq2seq as seq2seq_demo
from raymill.sources.frames import midi

SHORT = ["train.max_steps=2", "train.batch_size=4", "data.max_val_examples=4"]


def sft(folder, configs):
    (folder / "chats.yaml").write_text(configs[0])
    tiny.pretrained(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny.text_corpus(folder / "chats.jsonl")
    return SHORT, ["runs/sft/model/chat_template.jinja", "runs/adapter/export/model.safetensors"]


def data(folder, configs):
    (folder / "mix.yaml").write_text(configs[0])
    tiny.pretrained(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny.text_corpus(folder / "chats.jsonl")
    (folder / "maths").mkdir()
    tiny.write_lines(folder / "maths/sums.jsonl", [{"instruction": f"{n}+1", "output": str(n + 1)} for n in range(9)])
    (folder / "support.csv").write_text("prompt,completion\nHelp,Gladly\nThanks,Welcome\n")
    return SHORT, ["runs/more-maths/model"]


def from_axolotl_or_trl(folder, configs):
    (folder / "lora.yaml").write_text(configs[0])
    tiny.pretrained(folder / "Qwen/Qwen3-0.6B")
    tiny.text_corpus(folder / "chats.jsonl")
    return SHORT, ["runs/lora/export/model.safetensors"]


def dpo(folder, configs):
    (folder / "pairs.yaml").write_text(configs[0])
    tiny.write_lines(folder / "pairs.jsonl", [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in range(9)])
    values = {"recipe": "sft", "model": {"name": str(tiny.pretrained(folder / "base"))}, "generate": {"length": 4}}
    raymill.train(values | {"data": {"path": str(tiny.text_corpus(folder / "chats.jsonl"))}}, SHORT)
    return [*SHORT, "generate.length=4"], ["runs/dpo/model/README.md", "runs/sft/comparison.html"]


def sharing(folder, configs):
    (folder / "small.yaml").write_text(configs[0])
    for size in ("135M", "1.7B"):
        tiny.pretrained(folder / f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    tiny.text_corpus(folder / "chats.jsonl")
    tiny.text_corpus(folder / "questions.jsonl", 3)
    return SHORT, ["answers.jsonl"]


def multipack(folder, configs):
    (folder / "speech.yaml").write_text(configs[0])
    tiny.pretrained(folder / "Qwen/Qwen3-0.6B")  # a folder of the hub's name takes its place
    corpus = tiny.speech_corpus(folder / "corpora/fleurs", train=8, dev=2)
    for file in list(corpus.glob("*/en_us-*")):
        shutil.copy(file, file.with_name(file.name.replace("en_us", "de_de")))
    tiny.speech_corpus(folder / "corpora/other", train=2, dev=2)
    (folder / "codes").mkdir()
    with ZipFile(corpus / "neucodec/en_us-dev.zip") as archive:
        (folder / "codes/123.pt").write_bytes(archive.read(archive.namelist()[0]))
    tiny_codecs.codec(folder / "kyutai/mimi")
    shutil.copy(tiny_codecs.recordings(folder / "clips", 4).with_name("0.wav"), folder / "take.wav")
    return SHORT, ["runs/speech/model/raymill.json", "runs/digits/model", "said.wav"]


def gpt(folder, configs):
    (folder / "tinyshakespeare.txt").write_text(topics["compound"], encoding="utf-8")
    return SHORT, ["runs/gpt-shakespeare/model/model.safetensors"]


def lora(folder, configs):
    songs = lora_demo.write_songs(folder / "DadaGP-v1.1", 20, measures=2)
    metadata = songs / "_DadaGP_all_metadata.json"
    metadata.write_text(metadata.read_text().replace("genre:blues", "genre:rock"))
    shutil.copy(songs / "metal/0.gp5.tokens.txt", folder / "intro.tokens.txt")
    tiny.pretrained(folder / "distilbert/distilgpt2", "gpt2", {"n_embd": 32, "n_head": 2, "n_layer": 1})
    return SHORT, ["song.tokens.txt", "song-2.mid", "runs/lora-dadagp/export/model.safetensors"]


def distill(folder, configs):
    encoders.write(folder / "sentence-transformers/all-MiniLM-L6-v2", "bert")
    for seed, name in enumerate(("sentences.txt", "lines.txt")):
        (folder / name).write_text("\n".join(distill_demo.sentences(40, seed)))
    return SHORT, [
        "runs/distill/model/bert.student.int8.onnx",
        "runs/distill/export/modules.json",
        "data/other/dataset.json",
    ]


def seq2seq(folder, configs):
    (folder / "recordings").mkdir()
    for seed in range(2):
        samples, notes = seq2seq_demo.play(seed, 1)
        seq2seq_demo.write_sound(folder / f"recordings/{seed}.wav", samples)
        (folder / f"recordings/{seed}.mid").write_bytes(midi.to_midi(notes))
    shutil.copy(folder / "recordings/0.wav", folder / "take.wav")
    return SHORT, ["take.mid"]


def gpus(folder, configs):
    (folder / "big.yaml").write_text(configs[0])
    tiny.pretrained(folder / "Qwen/Qwen3-8B", fields=tiny.QWEN | {"max_position_embeddings": 2048})
    turns = [[("user", f"{number} and 1?"), ("assistant", str(number + 1))] for number in range(20)]
    tiny.write_lines(
        folder / "chats.jsonl", [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in turns]
    )
    return [], []


def resuming(folder, configs):
    write_config(folder / "config.yaml", regression.values(folder, "runs/first", "train.max_steps=400"))
    raymill.train("config.yaml", ["train.checkpoint_every=100", "train.keep_checkpoints=9"])
    return ["train.checkpoint_every=100", "train.keep_checkpoints=9"], ["runs/next/model"]


def before_each_command(folder):
    """The first run of `resuming` is taken back to where a kill after step 300 would have left it."""
    if (summary := folder / "runs/first/summary.json").exists():
        summary.write_text(summary.read_text().replace('"finished"', '"running"'))
        for checkpoint in folder.glob("runs/first/checkpoints/step-*"):
            if checkpoint.name not in ("step-00000200", "step-00000300"):
                shutil.rmtree(checkpoint)


def sweeps(folder, configs):
    sft(folder, configs)
    (folder / "sweep.yaml").write_text(configs[0] + "train: {max_steps: 1}\ngenerate: {length: 1}\n")
    return [], ["runs/sweep/trials/0012/model", "runs/sweep/best/model"]


def clusters(folder, configs):
    """In this process: tests/cluster runs the same on several workers."""
    sft(folder, ["recipe: sft\nmodel: {name: HuggingFaceTB/SmolLM2-135M-Instruct}\ndata: {path: chats.jsonl}\n"])
    return [*SHORT, "scale.workers=1"], ["runs/two/model"]


def runs(folder, configs):
    return SHORT, ["demo/run/model"]
