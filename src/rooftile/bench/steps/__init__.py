"""The benchmark's `training_step`: whole steps of Hugging Face models, under each way to speed one up."""
