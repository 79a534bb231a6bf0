"""What a kernel costs on a device."""
