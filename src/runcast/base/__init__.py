"""What every package needs: errors, units, options, files, progress and timing."""
