# An autoscaling GPU cluster on AWS. docs/clusters.md lists what to create first; fill in each REPLACE_ME.
cluster_name: raymill
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  # Ray's own security group lets in SSH and the other nodes, nothing else: `ray dashboard cluster.yaml` tunnels.

auth:
  ssh_user: ubuntu

available_node_types:
  head:
    resources: {CPU: 0}  # it drives runs, and takes no worker
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: REPLACE_ME  # Ubuntu with NVIDIA's driver and Python 3.14
      IamInstanceProfile: {Name: REPLACE_ME}  # launches nodes, and reads and writes the bucket
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, Encrypted: true}}]
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: REPLACE_ME
      IamInstanceProfile: {Name: REPLACE_ME}  # reads and writes the bucket, which is the shared storage
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, Encrypted: true}}]
head_node_type: head

file_mounts:
  ~/raymill/src: src
  ~/raymill/pyproject.toml: pyproject.toml
  ~/raymill/constraints.txt: constraints.txt
  ~/raymill/README.md: README.md
  ~/.ray/auth_token: ~/.ray/auth_token  # made by `ray get-auth-token --generate`

setup_commands:
  - python3.14 -m venv ~/venv
  - ~/venv/bin/pip install -c ~/raymill/constraints.txt "$HOME/raymill[audio,onnx,optuna]" boto3
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=$HOME/venv/bin:$PATH RAY_AUTH_MODE=token' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
