"""Infrastructure that every op uses: back ends, device profiles, kernel launches, registration and checks."""
