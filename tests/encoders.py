"""Tiny random teachers of each family, with tokenizers of their own kind."""

import tokenizers
import torch
import transformers
from tokenizers import models, pre_tokenizers, processors, trainers

from raymill.demos import distill as demo

WIDTH = 16
_MARKS = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}


def _tokenizer(kind):
    if kind in ("bert", "distilbert"):
        return transformers.BertTokenizer({token: number for number, token in enumerate(demo.TOKENS)})
    marks = {"eos_token": "<|end|>"} if kind == "gpt2" else _MARKS
    settings = {"special_tokens": list(marks.values()), "show_progress": False}
    if kind in ("roberta", "gpt2"):
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **settings)
    else:
        backend = tokenizers.Tokenizer(models.Unigram())
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(vocab_size=80, unk_token="<unk>", **settings)
    backend.train_from_iterator(demo.sentences(50, seed=9), trainer)
    if kind != "gpt2":
        template = "$A </s>" if kind == "t5" else "<s> $A </s>"
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 2)])
    backend.add_tokens(["\n", "  "])  # as ModernBERT has, and as vocab.txt cannot hold them
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **marks)


def write(folder, kind, layers=3):
    """Returns the model, as far as it gives the vectors, and its tokenizer."""
    tokenizer = _tokenizer(kind)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": layers, "num_attention_heads": 2, "intermediate_size": 24}
    sizes |= {"roberta": {"type_vocab_size": 1}, "distilbert": {"hidden_dim": 24}, "t5": {"d_ff": 24}}.get(kind, {})
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval()
    for name, weight in model.named_parameters():  # so that no two biases or norms are alike
        weight.data += 0.2 * torch.randn_like(weight)
        weight.data *= "relative_attention_bias" not in name or kind != "mpnet"
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return model.get_encoder() if kind == "t5" else model, tokenizer
