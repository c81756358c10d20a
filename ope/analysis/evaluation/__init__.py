"""What would follow from deploying a policy."""
