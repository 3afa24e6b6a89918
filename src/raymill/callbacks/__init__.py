"""All that happens around the training steps. `Callback` in `engine/callback.py` names the hooks."""
