"""What dpo's defaults teach SmolLM2-135M-Instruct: python -m benchmarks.dpo_quality [key=value]..."""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.sft_quality import MODEL, docs


def main(*overrides: str) -> None:
    """On 200 questions about Python, a brief answer is preferred to the same one behind a few words of small talk."""
    import raymill

    talk = ("Good question!", "Well, let me think.", "I am glad you asked.", "Sure thing, friend.", "Hmm, okay.")
    answers = [(question, " ".join(answer.split()[:12])) for question, answer in docs()[:200]]
    pairs = [{"prompt": q, "chosen": a, "rejected": f"{talk[n % 5]} {a}"} for n, (q, a) in enumerate(answers)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
        data = {"path": f"{folder}/pairs.jsonl", "val_fraction": 0.25}
        config = {"recipe": "dpo", "output": f"{folder}/run", "model": {"name": MODEL}, "data": data}
        summary = raymill.train(config, overrides)
    print(json.dumps({key: value for key, value in summary.items() if key.startswith(("val_", "steps", "shared"))}))


if __name__ == "__main__":
    main(*sys.argv[1:])
