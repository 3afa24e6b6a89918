"""Callbacks as a user would write them."""

import gc
import weakref

import torch

import raymill


class StopAtFive(raymill.Callback):
    def on_step(self, run):
        if run.step == 5 and run.world.rank == run.world.size - 1:  # one worker's call is enough
            run.stop()


class Count(raymill.Callback):
    def __init__(self):
        self.calls, self.heard, self.hooks = 0, [], []

    def on_start(self, run):
        self.hooks.append(("start", run.step))

    def on_step(self, run):
        self.calls += 1
        run.log({"calls": self.calls})

    def on_evaluate(self, run, metrics):
        self.hooks.append(("evaluate", run.step, metrics["val_examples"]))

    def on_end(self, run):
        self.hooks.append(("end", run.step))

    def on_report(self, report):
        self.heard += [row["step"] for row in report.rows if "train_loss" in row]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class SmallCard(raymill.Callback):
    """From step 7 on, the last worker runs out of memory between two blocks, unless its pass is small enough."""

    def __init__(self, where, most_rows=0):
        self.where, self.most_rows = where, most_rows

    def __setstate__(self, state):
        vars(self).update(state)
        if torch.distributed.is_initialized() and torch.distributed.get_rank():
            torch.__version__ = type(torch.__version__)(f"{torch.__version__}.other")  # machines may differ

    def on_start(self, run):
        def fail(*_):
            execution = run.trainer.execution
            fits = execution.micro_batch_size <= self.most_rows or execution.gradient_checkpointing
            if run.step >= 6 and not fits and run.world.rank == run.world.size - 1:
                raise torch.OutOfMemoryError

        def between(block, inputs, output):
            if block.training:
                fail() if self.where == "forward" else output.register_hook(fail)

        run.model.blocks[0].register_forward_hook(between)


class HeldBytes(raymill.Callback):
    """Logs the bytes of all tensors at the end of a forward pass, those kept for the backward pass included."""

    def on_start(self, run):
        saved = weakref.WeakSet()

        def keep(tensor):
            saved.add(tensor.untyped_storage())
            return tensor.detach()

        def count(model, inputs, output):
            plain = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
            self.held = sum(storage.nbytes() for storage in {*saved, *(each.untyped_storage() for each in plain)})

        run.cleanup.enter_context(torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor))
        run.model.register_forward_hook(count)

    def on_step(self, run):
        run.log({"held": self.held})


class Interrupt(raymill.Callback):
    def on_step(self, run):
        if run.step == 7:
            raise KeyboardInterrupt


class LeavesAFileOpen(raymill.Callback):
    files = []  # noqa: RUF012

    def on_end(self, run):
        self.files.append(open(run.folder / "notes.txt", "w"))  # noqa: SIM115
        self.files[0].write("unflushed")
