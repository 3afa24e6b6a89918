# A run on Kubernetes, with KubeRay 1.6 or later. Push the Dockerfile's image, and fill in each REPLACE_ME.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raymill
spec:
  entrypoint: raymill train s3://REPLACE_ME/config.yaml output=s3://REPLACE_ME/runs/first scale.workers=4
  backoffLimit: 2  # each retry gets a new cluster, and resumes the run
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "120"
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # it drives the run, and takes no worker
      template:
        spec:
          serviceAccountName: REPLACE_ME  # reads and writes the bucket
          containers:
            - name: head
              image: REPLACE_ME
              resources: {limits: {cpu: "4", memory: 16Gi}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: REPLACE_ME
            containers:
              - name: worker
                image: REPLACE_ME
                resources: {limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}}
      - groupName: readers  # these decode the data; without them, the GPU nodes do
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: REPLACE_ME
            containers:
              - name: reader
                image: REPLACE_ME
                resources: {limits: {cpu: "16", memory: 32Gi}}
