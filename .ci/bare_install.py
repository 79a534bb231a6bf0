"""In an install with no extras, the README's commands work, and each command that needs an extra says which.

Usage: python .ci/bare_install.py [--samples], in an empty folder. --samples checks the README's outputs too.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from docs_commands import ROOT, check_page

HOME = Path("home").absolute()
NEEDS = {
    "vision": "profile timm:resnet18",
    "diffusion": "profile sdxl",
    "prices": "prices update",
    "serve": "serve",
    "blocks": "blocks predict 4801d8 --cpu skl",
    "cluster": "record linear --scheduler tcp://127.0.0.1:1 -o unused.parquet",
    "onnx": "place resnet-18 --backends onnxruntime",
    "openvino": "place resnet-18 --backends openvino",
    "opencl": "place resnet-18 --backends opencl",
}


def run(arguments):
    # Should gpuhunt be present after all, it must not be sent to its real source.
    environment = os.environ | {"RUNCAST_HOME": str(HOME), "GPUHUNT_CATALOG_URL": "file:///nonexistent"}
    command = [Path(sys.executable).with_name("runcast"), *arguments.split()]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def answer(arguments):
    result = run(arguments)
    assert result.returncode == 0, (arguments, result.stderr)
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def main():
    assert check_page(ROOT / "README.md", samples="check" if "--samples" in sys.argv else "ignore", home=HOME)

    # An installed copy must find its own files to keep a trace. No preset has this config.
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_layer": 2}
    Path("config.json").write_text(json.dumps(config))
    kept = set(HOME.glob("cache/traces/*"))
    question = "predict config.json --mode train --batch 8 --seq 1024 --dtype amp-fp16 --on t4,h100-sxm --json"
    slow, fast = answer(question)
    assert slow["seconds"] > fast["seconds"] > 0, (slow, fast)
    assert set(HOME.glob("cache/traces/*")) > kept, "no trace was kept"
    assert answer(question) == [slow, fast]

    for arguments in ("prices", "results list"):
        answer(arguments)
    for extra, arguments in NEEDS.items():
        result = run(arguments)
        assert result.returncode == 2, (arguments, result.stdout, result.stderr)
        assert "pip install" in result.stderr, (arguments, result.stderr)
        assert f"[{extra}]" in result.stderr, (arguments, result.stderr)
    print("An install with no extras works.")


if __name__ == "__main__":
    main()
