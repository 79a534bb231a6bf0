"""The cases of `benchmarks/public_scripts.py`. Each module here, apart from `entry`, lists its own under `SCRIPTS`."""
