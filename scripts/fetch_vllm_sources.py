"""Unpack the Python sources of official vLLM releases into `.venv-vllm/releases/VERSION/`.

    python scripts/fetch_vllm_sources.py [VERSION...]

The patch tests import these in place of an installed vLLM. With no version, it fetches all that they use.
A release that is there already is left alone. pip does the downloading, so its index settings apply.
"""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

RELEASES = Path(__file__).resolve().parent.parent / ".venv-vllm" / "releases"
TESTED = (
    "0.13.0", "0.14.0", "0.15.1", "0.19.1", "0.20.0", "0.22.1",
    "0.23.0", "0.27.1", "0.29.0", "0.30.0", "0.35.0",
)  # fmt: skip
# The same wheel on every machine: only its Python files are kept.
PLATFORMS = ("manylinux1", "manylinux_2_24", "manylinux_2_28", "manylinux_2_31", "manylinux_2_35")


def fetch(version: str) -> Path:
    home = RELEASES / version
    if home.exists():
        return home
    with tempfile.TemporaryDirectory(dir=RELEASES, prefix=".partial-") as scratch:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-cache-dir"]
        download += [f"--platform={platform}_x86_64" for platform in PLATFORMS]
        download += ["--only-binary=:all:", "--python-version=3.11", f"--dest={scratch}", f"vllm=={version}"]
        subprocess.run(download, check=True)
        unpacked = Path(scratch) / version
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(unpacked, [n for n in wheel.namelist() if n.endswith((".py", "/METADATA"))])
        unpacked.rename(home)  # whole or absent, however the script is interrupted
    return home


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("versions", nargs="*", default=TESTED)
    RELEASES.mkdir(parents=True, exist_ok=True)
    try:
        with ThreadPoolExecutor(max_workers=3) as pool:
            for home in pool.map(fetch, dict.fromkeys(parser.parse_args().versions)):
                print(home)
    except subprocess.CalledProcessError as error:
        sys.exit(f"Could not download {error.cmd[-1]} (pip's reason is above). Run this again to resume.")


if __name__ == "__main__":
    main()
