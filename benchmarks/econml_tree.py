"""Fits EconML's DRPolicyTree to saved rows and prints its nodes. It runs in EconML's own environment."""

import json
import sys

import numpy as np
from econml.policy import DRPolicyTree

rows = np.load(sys.argv[1])
fitted = DRPolicyTree(max_depth=2, random_state=0).fit(rows["y"], rows["arm"], X=rows["x"], groups=rows["group"])
tree = fitted.policy_model_.tree_
nodes = {"left": tree.children_left, "right": tree.children_right, "feature": tree.feature, "threshold": tree.threshold}
nodes["arm"] = tree.value[:, :, 0].argmax(axis=1)
assert (nodes["arm"][fitted.policy_model_.apply(rows["x"])] == fitted.predict(rows["x"])).all()
print(json.dumps({name: values.tolist() for name, values in nodes.items()}))
