"""See how one server's latency grows with its load, and where it gives out.

python simulate_a_server.py [MODEL]
"""

import sys

import runcast

model = sys.argv[1] if len(sys.argv) > 1 else "llama-3.1-8b"

# Prompts of 1,024 tokens and answers of 256. A profile saves tracing the model again for each load.
profile = runcast.profile(model, mode="generate", seq=1024, new_tokens=256)

highest_rate = runcast.simulate(profile, on="l40s", rate=1).max_requests_per_second
print(f"One L40S holds up to {highest_rate:.1f} requests a second.")

results = {share: runcast.simulate(profile, on="l40s", rate=share * highest_rate) for share in (0.25, 0.5, 0.9, 1.5)}
for share, result in results.items():
    if result.overloaded:  # its queue grows without end, so it has no latencies
        print(f"At {share:.0%} of that, it is overloaded.")
    else:
        print(
            f"At {share:.0%} of that, 99% of requests get their first token within {result.ttft_p99_seconds:.2f} s. "
            f"A later token takes {result.tpot_seconds * 1000:.0f} ms, "
            f"and a million cost ${result.cost_per_million_tokens:.2f}."
        )
