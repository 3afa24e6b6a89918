"""A recipe with a validation loss for each source, under names as users might type them."""

from regression import Regression

NAMES = ['web, "clean" <b>', "examples", "../日本語\n[v1.2] (a+b)", "../日本語\n[v1.2] (a*b)"]
FACTORS = {f"val_loss/{name}": factor for factor, name in enumerate(NAMES, 2)}


class BySource(Regression):
    def metrics(self, sums):
        return {name.removeprefix("val_"): factor * sums["loss"] / sums["count"] for name, factor in FACTORS.items()}
