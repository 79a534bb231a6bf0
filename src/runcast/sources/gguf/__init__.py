"""Reading a GGUF's header, on disk or on the hub, and the transformers config that it stands for."""
