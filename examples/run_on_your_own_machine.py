"""See which language models run on a Mac or a desktop, and how to start one of them with llama.cpp.

MACHINE is a name from `runcast devices`, or `local` for the one that you are on.

python run_on_your_own_machine.py [MACHINE] [MODEL]
"""

import sys

import runcast

machine = sys.argv[1] if len(sys.argv) > 1 else "m4-pro-24gb"
model = sys.argv[2] if len(sys.argv) > 2 else "qwen3-14b"

# Without a model, a plan lists the presets that run.
presets = runcast.plan(on=machine, engine="llama.cpp")
for choice in presets.choices:
    gigabytes, speed = choice.file_bytes / 1e9, choice.output_tokens_per_second
    print(f"{choice.model} in {choice.quantize}: {gigabytes:.1f} GB, about {speed:.0f} tokens a second")

# With one, it finds the most faithful quantisation that fits and is fast enough.
plan = runcast.plan(model, on=machine, engine="llama.cpp", min_throughput=12)
if plan.best is None:
    sys.exit(plan.reason)
best = plan.best
low, high = best.low_output_tokens_per_second, best.high_output_tokens_per_second
print(f"\nFor {low:.0f} to {high:.0f} tokens a second from {model}, get its {best.quantize} file and run:")
print(best.command)
