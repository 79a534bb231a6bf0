"""One small formula per operator, over shapes alone. Each file holds one family, and names arguments as torch does."""
