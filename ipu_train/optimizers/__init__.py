"""The weight update: loss scaling, accumulation, update rules and schedules."""
