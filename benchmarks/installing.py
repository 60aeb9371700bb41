"""Install each peer library in a separate Python environment under benchmarks/.peers, on first use."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

PACKAGES = {
    "rejax": ["rejax==0.1.3", "gymnax<1"],
    "sb3": ["stable-baselines3==2.9.*", "rl_zoo3==2.9.*", "torch==2.16.*"],
    "mlagents": ["mlagents==1.1.0", "torch==2.8.*", "numpy==1.23.5", "setuptools<81"],
}
# mlagents 1.1.0 requires Python 3.10.12 or an earlier 3.10. The other peers use the interpreter that runs this file.
PINNED_PYTHON_VERSIONS = {"mlagents": "3.10.12"}


def ensure_peer_python(peer):
    """Return the interpreter of the environment of `peer`, installing it if it is missing or outdated."""
    prefix = Path(__file__).absolute().parent / ".peers" / peer
    python = prefix / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    # The marker records the requirements, so an environment is rebuilt after a change of Python or package versions.
    python_version = PINNED_PYTHON_VERSIONS.get(peer, sysconfig.get_python_version())
    marker_path = prefix / "installed"
    requirements = " ".join([f"python=={python_version}", *PACKAGES[peer]])
    if not marker_path.exists() or marker_path.read_text() != requirements:
        print(f"Installing {peer} in {prefix}", file=sys.stderr)
        if prefix.exists():
            shutil.rmtree(prefix)
        if peer in PINNED_PYTHON_VERSIONS:
            _create_conda_environment(prefix, python_version)
        else:
            venv.create(prefix, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES[peer]], check=True)
        marker_path.write_text(requirements)
    return python


def _create_conda_environment(prefix, version):
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if not conda:
        sys.exit(f"{prefix.name} needs Python {version}. Install micromamba or conda, which can download it.")
    command = [conda, "create", "--yes", "--quiet", "--prefix", prefix, "--channel", "conda-forge"]
    subprocess.run([*command, f"python={version}", "pip"], check=True, stdout=subprocess.DEVNULL)
