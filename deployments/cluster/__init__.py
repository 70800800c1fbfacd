"""What replicas need to work together: fingerprints, rollouts, handover and status."""
