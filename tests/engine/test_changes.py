"""`train.changes`."""

import pytest
import safetensors.torch
import torch
from regression import values
from support import assert_same_curve, rows

import raymill

CONSTANT = "train.schedule=constant", "train.warmup=0", "model.dropout=0.1"


def test_a_change_holds_from_its_step_and_may_be_added_to_a_run_that_has_not_reached_it(tmp_path):
    change = "train.changes=[{step: 7, lr: 0.003}, {step: 9, clip: null}]"
    raymill.train(values(tmp_path, "whole", *CONSTANT, change))
    assert [row["lr"] for row in rows(tmp_path / "whole")] == [0.01] * 7 + [0.003] * 8
    raymill.train(values(tmp_path, "run", *CONSTANT, "train.max_steps=7"))
    with pytest.raises(raymill.InputError, match=r"train\.changes was"):
        raymill.train(values(tmp_path, "run", *CONSTANT, "train.changes=[{step: 6, lr: 0.003}]"))
    raymill.train(values(tmp_path, "run", *CONSTANT, change))
    assert_same_curve(tmp_path / "run", tmp_path / "whole", tolerance=0)


@pytest.mark.parametrize("optimizer", ["adamw", "torch.optim:SGD"])
def test_the_optimizer_gets_the_new_values(optimizer, tmp_path):
    """So small a learning rate leaves only the decay, which then halves each weight."""
    keys = *CONSTANT, f"train.optimizer={optimizer}", "train.changes=[{step: 2, lr: 1e-9, weight_decay: 5e8}]"
    for steps in (2, 3):
        raymill.train(values(tmp_path, str(steps), *keys, f"train.max_steps={steps}"))
    before, after = (safetensors.torch.load_file(tmp_path / run / "model/model.safetensors") for run in "23")
    torch.testing.assert_close(after, {name: weight / 2 for name, weight in before.items()})


@pytest.mark.parametrize(
    "changes, message",
    [
        ("[{step: 2, batch_size: 4}]", "any of lr, weight_decay"),
        ("[{step: 2, lr: 1}, {step: 2, lr: 2}]", "a later `step`"),
        ("[{step: 2, lr: -1}]", "at step 2, lr .*greater than 0"),
    ],
)
def test_bad_changes_are_refused(changes, message, tmp_path):
    with pytest.raises(raymill.InputError, match=message):
        raymill.train(values(tmp_path, "run", f"train.changes={changes}"))
