"""One architecture trained fully and then evaluated."""
