"""SmolLM2's greedy answers to 64 prompts of skewed lengths, in fp32 and CPU time. All sides must give the same."""

import json
import random
import time
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import batched, count

from benchmarks.harness import Comparison, Sample, Setting
from benchmarks.rows.sft import MODEL, sentences

PROMPTS, LENGTH = 64, 64
ASKS = ("Sum this up: {}", "Which word comes first in this? {}", "Is this about printing? {}", "Go on: {}")


def write_prompts(setting: Setting) -> None:
    import raymill

    draw, texts = random.Random(0), sentences(setting)
    prompts = (" ".join(draw.choices(texts, k=min(int(draw.paretovariate(1.5)), 8))) for _ in range(PROMPTS))
    records = ({"prompt": draw.choice(ASKS).format(text), "completion": "Yes."} for text in prompts)
    (file := setting.scratch / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = {"path": str(file), "val_fraction": 0, "max_train_examples": 1}
    config = {"recipe": "sft", "output": str(setting.scratch / "run"), "model": {"name": MODEL}, "data": data}
    raymill.train(config, ["train.max_steps=1", "train.lr=1e-9", "export.dtype=fp32"])


def sample(began: float, answers: list[str]) -> Sample:
    return Sample(time.process_time() - began, PROMPTS, zlib.crc32("\0".join(map(str.strip, answers)).encode()))


def ours(setting: Setting) -> Iterator[Sample]:
    """The whole call, with loading the model."""
    import raymill.process

    raymill.process.claim()
    generate, data = raymill.generate, setting.scratch / "prompts.jsonl"
    for number in count():
        began, output = time.process_time(), setting.scratch / f"{number}.jsonl"
        generate(setting.scratch / "run", [], [f"generate.length={LENGTH}"], data=data, output=output)
        yield sample(began, [json.loads(line)["output"] for line in output.read_text().splitlines()])


def plain(size: int | None, setting: Setting) -> Iterator[Sample]:
    """`generate` on batches of this size, sorted by length, or else transformers' continuous batching."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := setting.scratch / "run/model", padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    prompts = [json.loads(line)["prompt"] for line in (setting.scratch / "prompts.jsonl").read_text().splitlines()]
    model.generation_config.update(max_new_tokens=LENGTH, do_sample=False)
    while True:
        began, chats, found = time.process_time(), [[{"role": "user", "content": text}] for text in prompts], {}
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        for part in batched(sorted(range(PROMPTS), key=lambda at: len(ids[at])), size, strict=True) if size else ():
            batch = tokenizer.pad({"input_ids": [ids[at] for at in part]}, return_tensors="pt")
            found |= zip(part, model.generate(**batch)[:, batch["input_ids"].shape[1] :], strict=True)
        if not size:
            cache = transformers.ContinuousBatchingConfig(block_size=32, num_blocks=512, max_batch_tokens=512)
            results = model.generate_batch(ids, continuous_batching_config=cache, progress_bar=False).values()
            found = dict(enumerate(result.generated_tokens for result in results))
        yield sample(began, [tokenizer.decode(found[at], skip_special_tokens=True) for at in range(PROMPTS)])


def comparisons(device: str) -> Iterator[Comparison]:
    sides = {"raymill": ours, "one batch": partial(plain, PROMPTS), "sorted batches of 16": partial(plain, 16)}
    if device == "cpu":
        sides["continuous batching"] = partial(plain, None)
        yield Comparison("generate", "prompts", sides, write_prompts, tolerance=0)
