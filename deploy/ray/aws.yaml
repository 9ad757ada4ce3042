# Triptych on EC2. From the checkout's root, with boto3 installed and AWS credentials set:
#   ray up deploy/ray/aws.yaml
# Ray adds a worker for each replica that fits no running node, and ends idle ones.
cluster_name: triptych
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # Enough for the gateway and the store, and too little for a pool that reserves a core.
    resources: {CPU: 1}
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &ubuntu resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8}
    node_config: {InstanceType: c7a.2xlarge, ImageId: *ubuntu, BlockDeviceMappings: *disk}
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: *disk
  neuron:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 32, neuron_cores: 2}
    node_config:
      InstanceType: inf2.8xlarge
      ImageId: resolve:ssm:/aws/service/neuron/dlami/base/ubuntu-24.04/latest/image_id
      BlockDeviceMappings: *disk

file_mounts:
  ~/triptych/source: .  # Or a folder that holds a wheel, such as dist.
  ~/triptych/triptych.yaml: deploy/ray/triptych.yaml
  ~/triptych/setup.sh: deploy/ray/setup.sh
rsync_exclude: [.git, .venv, .tools, "*.so", __pycache__, ".*_cache"]
cluster_synced_files: [~/triptych/cluster]

setup_commands:
  - cloud-init status --wait || true
  - sudo apt-get update -qq && sudo apt-get -o DPkg::Lock::Timeout=300 install -y -qq g++ python3-venv
  - bash ~/triptych/setup.sh install boto3
head_setup_commands:
  - bash ~/triptych/setup.sh head
worker_setup_commands: []

head_start_ray_commands:
  - >-
    ray status >/dev/null 2>&1 ||
    ray start --head --port=6379 --include-dashboard=false
    --object-store-memory=100000000 --autoscaling-config="$HOME/ray_bootstrap_config.yaml"
  - triptych deploy ~/triptych/triptych.yaml
  - echo "The API and admin keys are in ~/triptych/keys on the head."
worker_start_ray_commands:
  # A node that only got new files keeps its replicas, for the upgrade to replace in turn.
  - pgrep -x raylet >/dev/null || ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=100000000
