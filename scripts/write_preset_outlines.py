"""Write the outlines of the presets that llama.cpp and MLX run into the package.

python scripts/write_preset_outlines.py
"""

import json

from runcast import RuncastError
from runcast.jobs.parsing import parse_source
from runcast.runtimes.local.outline import outline_of
from runcast.runtimes.local.preset_outlines import SHIPPED, folded
from runcast.sources.workloads.presets import PRESETS
from runcast.trace.workload_options import SHORT_GENERATION

_NOT_FOR_CHAT = ("gpt2", "bert")


def main() -> None:
    lines = []
    for name, figures in PRESETS.items():
        if figures["model_type"] in _NOT_FOR_CHAT:
            continue
        try:
            source, workload = parse_source(name, SHORT_GENERATION)
            outline = folded(outline_of(source.trace(workload)))
        except RuncastError as error:
            print(f"left out {name}: {error}")
            continue
        lines.append(f"{json.dumps(name)}: {json.dumps(outline, separators=(',', ':'))}")
    SHIPPED.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
