"""What a run tells people: its plan, its summary, its report page and its model card."""
