"""What every op stands on: back ends, device profiles, launches, registration and checks."""
