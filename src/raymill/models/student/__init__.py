"""A small encoder that stands in for a BERT teacher."""

import os

# onnxruntime reports each session to its makers unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
