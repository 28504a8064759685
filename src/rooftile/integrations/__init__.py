"""Other libraries, made to run our ops. Each is imported only when it is used."""
