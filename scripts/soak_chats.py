"""Writes a tiny run for soak.py: a mixture of three sets of made-up chats that share a long system prompt.

python scripts/soak_chats.py FOLDER
"""

import json
import random
import sys
from pathlib import Path

import yaml

from raymill.demos import sft

TASKS = {"shout": str.upper, "reverse": lambda text: text[::-1], "count": lambda text: str(len(text))}


def main() -> None:
    folder, dice = Path(sys.argv[1]).resolve(), random.Random(0)
    (folder / "sources").mkdir(parents=True)
    system = {"role": "system", "content": " ".join(dice.choices(sft.WORDS, k=60))}
    for task, answer in TASKS.items():
        with open(folder / f"sources/{task}.jsonl", "w") as file:
            for _ in range(300):
                text = " ".join(dice.choices(sft.WORDS, k=dice.randint(1, 6)))
                turns = [{"role": "user", "content": f"{task} {text}"}, {"role": "assistant", "content": answer(text)}]
                print(json.dumps({"messages": [system, *turns]}), file=file)
    sources = [{"path": f"{folder}/sources/{task}.jsonl", "weight": weight} for weight, task in enumerate(TASKS, 1)]
    config = {
        "recipe": "sft",
        "data": {"path": sources},
        "model": sft.write(folder)["model"],
        "train": {"max_steps": 300, "batch_size": 2, "lr": 5e-3, "eval_every": 50, "checkpoint_every": 2},
        "scale": {"engine": "local", "device": "cpu"},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


if __name__ == "__main__":
    main()
