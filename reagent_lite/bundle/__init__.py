"""The exported policy: its manifest, its exploration and its runtime. Needs no torch."""
