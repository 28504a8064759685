"""The benchmark: our back ends and their peers against the floor that the hardware sets."""
