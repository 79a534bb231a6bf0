"""What users ask: profile, predict, run, simulate, plan and advise."""
