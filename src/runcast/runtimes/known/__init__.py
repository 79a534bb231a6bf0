"""One file for each runtime. Every file here is imported, and lists what it defines under `RUNTIMES`."""
