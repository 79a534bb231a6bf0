"""From a priced step to a prediction."""
