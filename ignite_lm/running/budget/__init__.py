"""--budget: its rule, the counting of FLOPs, timing, and the settings that they come to."""
