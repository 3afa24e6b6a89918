"""Callbacks as a user would write them."""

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
