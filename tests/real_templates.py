"""Tiny models with the real chat templates that trl ships, and a tokenizer that reads bytes."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tiny
import tokenizers
import torch
import transformers

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
_SPECIAL = re.compile(r"<[|｜][^\s<>']+>|<\w+\|>|<\w+_of_\w+>|<sop>|\[/?(?:[A-Z_]{4,}|gMASK)\]")
_ADDED = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_MERGES = [("Ċ", "Ċ"), ("Ġ", "Ġ"), ("Ġ", "s")]  # so that a turn's first token can merge with the prompt's last


@cache
def tokenizer(name):
    """Its EOS is `</s>`, which few templates write: the token that ends a turn has to be found."""
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, _MERGES))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(sorted({"<s>", "</s>", *_SPECIAL.findall(template)}))
    core.add_tokens([token for token in _ADDED if token in template])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def model(folder, name, edit=None):
    words = tokenizer(name)
    ends = {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id}
    torch.manual_seed(0)
    lm = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(words), max_position_embeddings=4096, **ends, **tiny.SHAPE)
    )
    if edit:
        with torch.no_grad():
            edit(lm, words)
    lm.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder
