"""`evaluate`: what would follow from deploying a policy. Start reading at `pipeline`."""
