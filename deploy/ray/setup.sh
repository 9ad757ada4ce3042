#!/usr/bin/env bash
# Prepares a node. `setup.sh install [PACKAGE]...` runs on all, and `setup.sh head` on the head.
set -euo pipefail
cd ~/triptych

# The environment in which AWS's image for Neuron SDK 2.29 has NxD Inference.
NEURON_SDK=${NEURON_SDK:-/opt/aws_neuronx_venv_pytorch_2_9_nxd_inference}

# Lets env/ import the SDK's packages. pip leaves them as they are, and puts newer ones in env/.
link_neuron_sdk() {
  local site='import sysconfig; print(sysconfig.get_path("purelib"))' theirs
  theirs=$("$NEURON_SDK/bin/python" -c "$site")
  echo "import site; site.addsitedir('$theirs')" > "$(env/bin/python -c "$site")/neuron-sdk.pth"
}

# Many Chinese, Japanese and Korean PDFs rely on the reader's fonts.
install_fonts() {
  local sudo='sudo -n'
  [ "$(id -u)" != 0 ] || sudo=
  dpkg-query -s fonts-noto-cjk >/dev/null 2>&1 || {
    $sudo apt-get update -qq &&
      $sudo apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends fonts-noto-cjk
  } || echo "Could not install fonts-noto-cjk. PDFs that need such a font will be refused." >&2
}

install() {
  install_fonts
  [ -x env/bin/python ] || "${PYTHON:-python3}" -m venv env
  local package constraints=requirements.lock
  if [ -d "$NEURON_SDK" ]; then
    link_neuron_sdk
    constraints=neuron.lock
    "$NEURON_SDK/bin/python" neuron_constraints.py requirements.lock > "$constraints"
  fi
  package=$(ls -t source/triptych-*.whl 2>/dev/null | head -n 1 || true)
  env/bin/python -m pip install --quiet --constraint "$constraints" "./${package:-source}" "$@"
  # pip would otherwise keep an earlier wheel of the same version.
  [ -z "$package" ] || env/bin/python -m pip install --quiet --no-deps --force-reinstall "./$package"

  cat > activate <<'ACTIVATE'
export PATH="$HOME/triptych/env/bin:$PATH"
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH="$HOME/triptych/cluster/ray-token"
export RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
export RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
if [ -f ~/triptych/keys ]; then . ~/triptych/keys; fi
ACTIVATE
  # The SDK runs its compiler and its tools by name.
  [ ! -d "$NEURON_SDK" ] || echo "export PATH=\"\$PATH:$NEURON_SDK/bin:/opt/aws/neuron/bin\"" >> activate
  # Ray runs its own commands, such as `ray down`, after reading this file.
  grep -qs triptych/activate ~/.bashrc || echo '. ~/triptych/activate' >> ~/.bashrc
}

secret() { head -c 24 /dev/urandom | od -An -tx1 | tr -d ' \n'; }

# Made once. Ray copies cluster/ to the workers; keys stays on the head.
keys() {
  umask 077
  mkdir -p cluster
  [ -f cluster/ray-token ] || secret > cluster/ray-token
  [ -f keys ] || printf 'export %s=%s\n' \
    TRIPTYCH_API_KEY "$(secret)" TRIPTYCH_ADMIN_KEY "$(secret)" > keys
}

# A running autoscaler sets its workers up again only when their commands change, not their files.
stamp() {
  env/bin/python - <<'STAMP'
import hashlib, json, pathlib, yaml
from triptych.services.cluster.release import code_digest

file = pathlib.Path.home() / "ray_bootstrap_config.yaml"
config = yaml.safe_load(file.read_text())
lock = hashlib.sha256(pathlib.Path("requirements.lock").read_bytes()).hexdigest()
config["worker_setup_commands"].append(f"true {code_digest()} {lock}")
file.with_suffix(".new").write_text(json.dumps(config))
file.with_suffix(".new").replace(file)
STAMP
}

case "$1" in
  install) shift && install "$@" ;;
  head) keys && stamp ;;
esac
