# Triptych on EC2. From the checkout's root, with boto3 installed and AWS credentials set:
#   aws cloudformation deploy --stack-name triptych-head --capabilities CAPABILITY_NAMED_IAM \
#     --template-file deploy/ray/aws-role.yaml      # Once for an account.
#   make wheel && ray up deploy/ray/aws.yaml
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
# List only instance types that the region has. If it lacks one, even one with no workers, Ray
# detects no type's memory or kind of GPU, and adds no node for a pool that reserves those.
available_node_types:
  head:
    # Enough for the gateway and the store, and too little for a pool that reserves a core.
    resources: {CPU: 1}
    node_config:
      InstanceType: m7i.xlarge
      IamInstanceProfile: {Name: triptych-head}  # From aws-role.yaml.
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
  # For Neuron, choose a region that has Trn2, uncomment this type, and fill in the image of Neuron
  # SDK 2.29 (docs/reference/neuron.md). AWS's parameters name only the latest SDK, so look the id up:
  #   aws ec2 describe-images --region REGION --owners amazon --query 'Images[].ImageId' \
  #     --filters 'Name=name,Values=Deep Learning AMI Neuron (Ubuntu 24.04) 20260410'
  # neuron:
  #   min_workers: 0
  #   max_workers: 2
  #   resources: {CPU: 12, neuron_cores: 4}
  #   node_config:
  #     InstanceType: trn2.3xlarge
  #     ImageId: ami-of-neuron-sdk-2.29
  #     BlockDeviceMappings:
  #       - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 512, VolumeType: gp3}}

file_mounts:
  # Mount only single files: Ray copies all of a folder, and never deletes what it has copied.
  ~/triptych/triptych.whl: dist/triptych.whl  # From `make wheel`.
  ~/triptych/triptych.yaml: deploy/ray/triptych.yaml
  ~/triptych/setup.sh: deploy/ray/setup.sh
  ~/triptych/neuron_constraints.py: deploy/ray/neuron_constraints.py
  ~/triptych/requirements.lock: requirements.lock
cluster_synced_files: [~/triptych/cluster]

setup_commands:
  - cloud-init status --wait || true
  # Triton compiles its launchers as it runs, against Python's headers.
  - >-
    sudo apt-get update -qq &&
    sudo apt-get -o DPkg::Lock::Timeout=300 install -y -qq g++ python3-venv python3-dev
  - bash ~/triptych/setup.sh install boto3
head_setup_commands:
  - bash ~/triptych/setup.sh head
worker_setup_commands: []

# Ray's v2 autoscaler sets a worker up only once, so new code would never reach a running one.
head_start_ray_commands:
  - >-
    ray status >/dev/null 2>&1 ||
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --include-dashboard=false
    --object-store-memory=100000000 --autoscaling-config="$HOME/ray_bootstrap_config.yaml"
  - triptych deploy ~/triptych/triptych.yaml
  - echo "The API and admin keys are in ~/triptych/keys on the head."
worker_start_ray_commands:
  # A node that only got new files keeps its replicas, for the upgrade to replace in turn.
  - pgrep -x raylet >/dev/null || ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=100000000
