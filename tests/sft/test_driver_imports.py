import subprocess
import sys


def test_loading_a_recipe_does_not_import_transformers_models():
    """A driver on Ray builds no model, and its workers would wait for that import."""
    script = "import sys, raymill.api.training, raymill.recipes.sft; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "raymill.recipes.sft" in modules and "transformers.modeling_utils" not in modules
