"""The model and its beam search, against transformers."""

import numpy as np
import pytest
import torch
from seq2seq import made

from raymill.api.loading import load_recipe, open_model
from raymill.config.seq2seq import Generate
from raymill.data.index import Indexer
from raymill.engine.recipe import Batch
from raymill.models.t5 import decoding, weights

CPU = torch.device("cpu")


def fresh(folder, records, **sections):
    """A random model, its examples, and the model saved and opened by transformers."""
    torch.manual_seed(0)
    recipe = load_recipe(made.config(made.write(folder / "a.tfrecord", records), folder / "run", **sections))
    corpus = recipe.index(Indexer(str(folder / "cache")))
    model = recipe.build(corpus.assets, torch.float32)
    (folder / "model").mkdir()
    recipe.save(model, folder / "model")
    return model, corpus.train, *made.in_transformers(folder / "model")


def their_sequences(t5, embed, frames, beams, limit):
    rows = t5.generate(inputs_embeds=embed(torch.tensor(frames)), num_beams=beams, max_new_tokens=limit)[:, 1:].tolist()
    return [row[: row.index(0) + 1] if 0 in row else row for row in rows]


@pytest.mark.parametrize(("bins", "smoothing", "positions"), [(10, 0.0, True), (32, 0.2, False)])
def test_the_loss_and_gradients_are_those_of_transformers_on_padded_labels(tmp_path, bins, smoothing, positions):
    # Long enough for every bucket of distance, and uneven enough for several buckets of length.
    long = [made.record(size, 140, bins, labels=np.arange(size)[::-1]) for size in (150, 70, 68)]
    sections = {"data": {"frames": 140, "val_fraction": 0}, "model": {"positions": positions}}
    records = [made.record(seed, 140, bins) for seed in range(4)] + long
    model, examples, t5, embed = fresh(tmp_path, records, train={"label_smoothing": smoothing}, **sections)
    segments = examples.read(np.arange(7), 0)
    sums = model(Batch(examples.collate(segments), CPU))
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(item.labels) for item in segments], True, -100)
    logits = t5(inputs_embeds=embed(torch.tensor(np.stack([item.frames for item in segments]))), labels=labels).logits
    wanted = torch.nn.functional.cross_entropy(logits.mT, labels, label_smoothing=smoothing)
    torch.testing.assert_close(sums["loss"] / sums["count"], wanted)
    torch.autograd.backward([sums["loss"] / sums["count"], wanted])
    assert all(weight.grad.any() for weight in model.frontend.parameters())
    for weight in model.parameters():
        weight.data = weight.grad
    ours = weights.t5_weights(model)
    for name, weight in t5.named_parameters():
        torch.testing.assert_close(ours[name], weight.grad, atol=2e-5, rtol=1e-3)


def test_no_layer_of_the_decoder_sees_label_padding(tmp_path):
    model, examples, *_ = fresh(tmp_path, map(made.record, range(12)))
    arrays, rows = examples.collate(examples.read(np.arange(10), 0)), set()
    for name, module in model.decoder.named_modules():
        if isinstance(module, torch.nn.Linear) and "cross_kv" not in name:
            module.register_forward_hook(lambda _, inputs, result: rows.add(result.shape[:-1].numel()))
    model(Batch(arrays, CPU))
    assert rows == {arrays["label_lengths"].sum()}
    assert len(set(arrays["label_lengths"])) > 1


@pytest.mark.parametrize("beams", [1, 4, 32])
def test_a_trained_model_gives_the_sequences_of_generate(transcriber, beams):
    with open_model(str(transcriber[0]), []) as (recipe, _):
        model = recipe.build(transcriber[0] / "model", torch.float32).eval()
        examples = recipe.index(Indexer(str(transcriber[0] / "cache"))).val
    frames = np.stack([segment.frames for segment in examples.read(np.arange(40), 0)])
    with torch.no_grad():
        ours = decoding.transcribe(model, frames, Generate(beams=beams))
    assert ours == their_sequences(*made.in_transformers(transcriber[0] / "model"), frames, beams, 32)
    assert len(set(map(len, ours))) > 2


@pytest.mark.parametrize(("vocab", "beams", "limit"), [(9, 1, 5), (9, 3, 40), (40, 8, 90), (5, 8, 6), (40, 4, 1)])
def test_so_does_an_unsure_model_that_runs_into_the_limit(tmp_path, vocab, beams, limit):
    records = [made.record(seed, labels=np.array([1, 0])) for seed in range(12)]
    model, examples, t5, embed = fresh(tmp_path, records, data={"vocab_size": vocab, "val_fraction": 0})
    # A random T5 repeats its input token, as its embedding is tied.
    model.decoder_norm.weight.data.normal_()
    t5.decoder.final_layer_norm.weight.data.copy_(model.decoder_norm.weight)
    frames = np.stack([segment.frames for segment in examples.read(np.arange(12), 0)])
    with torch.no_grad():
        ours = decoding.transcribe(model.eval(), frames, Generate(beams=beams, max_tokens=limit))
    assert ours == their_sequences(t5, embed, frames, beams, limit)


def test_beams_share_the_frames_and_finished_segments_leave(transcriber):
    with open_model(str(transcriber[0]), []) as (recipe, _):
        model = recipe.build(transcriber[0] / "model", torch.float32).eval()
        examples = recipe.index(Indexer(str(transcriber[0] / "cache"))).val
    projected, stepped = [], []
    model.decoder[0].cross_kv.register_forward_hook(lambda _, inputs, result: projected.append(len(result)))
    model.decoder[0].wide_in.register_forward_hook(lambda _, inputs, result: stepped.append(len(result)))
    with torch.no_grad():
        decoding.transcribe(
            model, np.stack([item.frames for item in examples.read(np.arange(30), 0)]), Generate(beams=4)
        )
    assert projected == [30]
    assert stepped[0] == 30 > stepped[-1]
