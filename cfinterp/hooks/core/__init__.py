"""Sites, positions, interventions, and the one engine through which every tool runs a model."""
