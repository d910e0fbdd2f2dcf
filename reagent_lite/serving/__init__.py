"""The action service: decisions in process and over HTTP, and their log. Needs no torch."""
