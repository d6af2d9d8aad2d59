"""What a run tells people: its plan, its summary and its report page."""
