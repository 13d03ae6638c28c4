"""The steps of the method, which `api` strings together."""
