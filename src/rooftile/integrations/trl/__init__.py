"""TRL's trainers never call a model's loss. They share two functions for the head, which these modules replace."""
