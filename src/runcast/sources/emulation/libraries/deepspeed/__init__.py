"""A stand-in for the whole package `deepspeed`. Its engine runs one plain replica, and lowering adds ZeRO to that."""
