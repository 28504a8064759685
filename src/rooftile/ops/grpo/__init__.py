"""The GRPO family of policy-gradient losses."""
