"""Integrations that make other libraries run our ops. Each library is imported only when it is used."""
