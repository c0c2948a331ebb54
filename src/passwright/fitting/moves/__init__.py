"""The kinds of change that the search tries. Each offers candidates, and says which of them are progress."""
