"""Random codecs of each kind, and made-up recordings."""

import numpy as np
import soundfile
import torch
import transformers

_TRANSFORMER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = _TRANSFORMER | {"num_key_value_heads": 2, "head_dim": 8}
_SEMANTIC = _TRANSFORMER | {"model_type": "wav2vec2-bert"}
_ONE_CODEBOOK = _DECODER | {"hidden_size": 32, "head_dim": 16, "encoder_hidden_size": 2, "quantization_dim": 48}
_ONE_CODEBOOK |= {"semantic_model_config": _SEMANTIC, "quantization_levels": [4, 4, 4], "initializer_range": 0.2}
_BOOKS = {"codebook_size": 16, "codebook_dim": 16}
_MIMI = {"num_filters": 4, "num_quantizers": 3, "vector_quantization_hidden_dimension": 16, "upsample_groups": 16}
KINDS = {
    "mimi": (_DECODER | _BOOKS | _MIMI, "Encodec", 24000),
    "encodec": (_BOOKS | {"hidden_size": 16, "num_filters": 2, "target_bandwidths": [1.5]}, "Encodec", 24000),
    "dac": (_BOOKS | {"encoder_hidden_size": 2, "decoder_hidden_size": 16, "n_codebooks": 3}, "Dac", 16000),
    "neucodec": (_ONE_CODEBOOK, "NeuCodec", 16000),
    "xcodec2": (_ONE_CODEBOOK, "Xcodec2", 16000),
}


def codec(folder, kind="mimi", seed=0):
    fields, extractor, rate = KINDS[kind]
    torch.manual_seed(seed)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **fields))
    for name, values in model.state_dict().items():  # as they start, all sounds would have the same codes
        if name.endswith(("codebook.embed_sum", "codebook.embed")):
            values.normal_(std=0.3)
        elif name.endswith("bias"):
            values.normal_(std=0.01)
    model.save_pretrained(folder)
    getattr(transformers, f"{extractor}FeatureExtractor")(sampling_rate=rate).save_pretrained(folder)
    return folder


def sound(seed, rate=24000):
    random = np.random.default_rng(seed)
    return random.uniform(-0.9, 0.9, int(random.uniform(0.2, 0.6) * rate)).astype(np.float32)


def recordings(folder, count, rate=24000):
    """As a Hugging Face audio folder. Returns its table."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        soundfile.write(folder / f"{number}.wav", sound(number, rate), rate, "FLOAT")
    rows = "".join(f"{number}.wav,take {number}\n" for number in range(count))
    (folder / "metadata.csv").write_text(f"file_name,text\n{rows}")
    return folder / "metadata.csv"
