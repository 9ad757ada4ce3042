"""A cluster on a simulated clock. The router and the scheduler are real, and steps are priced."""
