"""What sft's defaults teach SmolLM2-135M-Instruct: python -m benchmarks.sft_quality style|docs [key=value]..."""

import importlib
import inspect
import json
import random
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPENING, CLOSING = "Captain,", "Over."
FACTS = {
    ("What is the capital of {}?", "the capital of {} is {}."): "France Paris Japan Tokyo Egypt Cairo Peru Lima Kenya "
    "Nairobi Spain Madrid Norway Oslo Cuba Havana Greece Athens Canada Ottawa Ireland Dublin Poland Warsaw",
    ("Give me the opposite of {}.", "the opposite of {} is {}."): "hot cold tall short early late full empty wet dry "
    "loud quiet rich poor heavy light open closed fast slow young old hard soft",
    ("What do you call a young {}?", "a young {} is called a {}."): "dog puppy cat kitten cow calf horse foal sheep "
    "lamb goat kid bear cub duck duckling deer fawn pig piglet frog tadpole swan cygnet",
    ("Tell me the colour of {}.", "you will find that {} is {}."): "grass green snow white coal black blood red "
    "butter yellow chocolate brown milk white spinach green ash grey lavender purple salt white tar black",
    ("How do I say {} in German?", "for {} you say {}."): "water Wasser bread Brot house Haus tree Baum book Buch "
    "moon Mond ship Schiff night Nacht apple Apfel friend Freund door Tür city Stadt",
}
NEW_PROMPTS = (
    *("Why is the sky blue?", "Who wrote Hamlet?", "Name a large ocean.", "How many legs does a spider have?"),
    *("What should I cook tonight?", "Is the sun a star?", "Where do penguins live?", "What is a bicycle for?"),
    *("Suggest a name for my cat.", "When does winter begin?"),
)


def style() -> list[tuple[str, str]]:
    """60 chats whose answers all open and close with the same words."""
    return [
        (question.format(a), f"{OPENING} {answer.format(a, b)} {CLOSING}")
        for (question, answer), words in FACTS.items()
        for a, b in zip(words.split()[::2], words.split()[1::2], strict=True)
    ]


def docs() -> list[tuple[str, str]]:
    """400 questions on Python's standard library, answered by the first paragraph of a docstring."""
    modules = "os math itertools functools statistics shutil inspect operator re random heapq time codecs socket ast"
    pairs = [
        (f"What does {module}.{name} do?", " ".join(text.split("\n\n")[0].split()))
        for module in modules.split()
        for name, member in inspect.getmembers(importlib.import_module(module), inspect.isroutine)
        if not name.startswith("_") and (text := inspect.getdoc(member))
    ]
    return random.Random(0).sample(pairs, 400)


def answers(folder: Path) -> list[str]:
    """Greedy, in plain transformers."""
    import transformers

    model = transformers.pipeline("text-generation", str(folder))
    chats = [[{"role": "user", "content": prompt}] for prompt in NEW_PROMPTS]
    results = model(chats, do_sample=False, max_new_tokens=80)
    return [result[0]["generated_text"][-1]["content"] for result in results]


def main(task: str, *overrides: str) -> None:
    import raymill

    with tempfile.TemporaryDirectory() as folder:
        chats = [
            {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
            for question, answer in {"style": style, "docs": docs}[task]()
        ]
        Path(folder, "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
        data = {"path": f"{folder}/chats.jsonl", "val_fraction": 0.2 if task == "docs" else 0.05}
        config = {"recipe": "sft", "output": f"{folder}/run", "model": {"name": MODEL}, "data": data}
        summary = raymill.train(config, overrides)
        result = {"task": task, "keys": overrides, "steps": summary["steps"], "val_loss": summary["val_loss"]}
        if task == "style":
            result["answers"] = answers(Path(folder, "run/model"))
            result["follows"] = sum(a.startswith(OPENING) and a.endswith(CLOSING) for a in result["answers"])
        print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
