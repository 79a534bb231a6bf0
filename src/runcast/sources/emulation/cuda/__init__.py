"""Standing in for CUDA. A tensor on the GPU is really on the meta device, and says otherwise."""
