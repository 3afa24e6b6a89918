"""32 songs from distilgpt2 with an adapter and a token for each event, in CPU time and with loading the model."""

import time
from collections.abc import Iterator

from benchmarks.harness import Comparison, Sample, Setting

SONGS, LENGTH, PROMPT = 32, 96, "artist:unknown downtune:0 tempo:120 start new_measure"


def train(setting: Setting) -> None:
    import raymill

    data = {"path": str(setting.data / "dadagp"), "extend_tokenizer": True, "max_length": 64, "max_val_examples": 1}
    config = {"recipe": "lora", "output": str(setting.scratch / "run"), "data": data}
    raymill.train(config, ["model.name=distilbert/distilgpt2", "train.max_steps=1", "train.batch_size=1"])


def ours(setting: Setting) -> Iterator[Sample]:
    import raymill.process

    raymill.process.claim()
    generate, keys = raymill.generate, [f"generate.takes={SONGS}", f"generate.length={LENGTH}"]
    while True:
        began = time.process_time()
        songs = generate(setting.scratch / "run", [PROMPT], keys)
        yield Sample(time.process_time() - began, sum(len(song.split()) - len(PROMPT.split()) for song in songs))


def unconstrained(setting: Setting) -> Iterator[Sample]:
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    sampling = {"do_sample": True, "top_k": 10, "top_p": 0.6, "num_return_sequences": SONGS}
    while True:
        began, folder = time.process_time(), setting.scratch / "run/model"
        model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        inputs = tokenizer(PROMPT, return_tensors="pt")
        model.generate(**inputs, min_new_tokens=LENGTH, max_new_tokens=LENGTH, **sampling)
        yield Sample(time.process_time() - began, SONGS * LENGTH)


def comparisons(device: str) -> Iterator[Comparison]:
    if device == "cpu":
        sides = {"raymill": ours, "one batch, unconstrained": unconstrained}
        yield Comparison("songs", "events", sides, train, needs_data=True)
