"""Find the cheapest servers for 50 requests a second. The prices are made up: put in your provider's.

python plan_for_a_rate.py [MODEL]
"""

import sys

import runcast

PRICES = {"l40s": 1.9, "h100-sxm": 3.5}  # dollars for one GPU and one hour

plan = runcast.plan(
    sys.argv[1] if len(sys.argv) > 1 else "llama-3.1-8b",
    rate=50,
    seq=1024,
    new_tokens=256,
    max_prefill_seconds=0.5,  # until the first token, for 99% of requests
    max_decode_step_seconds=0.03,  # for each later token
    on=list(PRICES),
    prices=PRICES,
)
if plan.best is None:
    sys.exit(plan.problem)

for choice in plan.choices:
    print(f"{choice.devices} x {choice.device}: ${choice.cost_per_hour:.2f} an hour")

best = plan.best
print(f"\nRent {best.devices} x {best.device}, and start:")
commands = {
    "each server": best.command,
    "each server that only prefills": best.prefill_command,
    "the router": best.router_command,
}
for what, command in commands.items():
    if command:  # a plan has only the commands that it needs
        print(f"  {what}: {command}")
