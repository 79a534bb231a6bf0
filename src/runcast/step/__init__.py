"""What a step costs: kernel costs, the timeline and memory."""
