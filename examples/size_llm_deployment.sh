#!/bin/sh
# Size generation in fixed batches: the cheapest way to make 2,000 tokens a second at 30 ms a token or less.
# For requests that arrive one by one, see plan_for_a_rate.py.
# The prices are made up: put in your provider's.
#
#     size_llm_deployment.sh [MODEL]
set -eu

runcast profile "${1:-llama-3.1-8b}" --mode generate --seq 1024 --new-tokens 256 -o served.json --overwrite >/dev/null

runcast plan served.json --engine serving --max-per-token 30ms --max-first-token 2s --min-throughput 2k \
    --max-devices 2 --on l40s,a100-sxm-80gb,h100-sxm \
    --price l40s=1.90 --price a100-sxm-80gb=2.00 --price h100-sxm=3.50 --html plan.html --overwrite

# What would fp8 weights change? The saved profile answers without tracing again.
runcast predict served.json --engine serving --batch 32 --quantize fp8 --on l40s,a100-sxm-80gb,h100-sxm --verbose
