# ray job submit --working-dir . --runtime-env ray_jobs/runtime_env.yaml -- raymill train CONFIG
# Runs the raymill of the uploaded checkout, on nodes that already have its dependencies.
env_vars:
  PYTHONPATH: src
  RAY_JOB_STOP_WAIT_TIME_S: "120"  # `ray job stop` otherwise leaves 3 s for the last checkpoint
excludes: [/tests, /benchmarks, /docs]  # without the slash, data/docs would be left out too
