import numpy as np
from econml.policy import DRPolicyTree
from protocol import serve


def policy_tree(rows):
    fitted = DRPolicyTree(max_depth=2, random_state=0).fit(rows["y"], rows["arm"], X=rows["x"], groups=rows["group"])
    tree = fitted.policy_model_.tree_
    nodes = {"left": tree.children_left, "right": tree.children_right, "feature": tree.feature}
    nodes |= {"threshold": tree.threshold, "arm": tree.value[:, :, 0].argmax(axis=1)}
    assert np.array_equal(nodes["arm"][fitted.policy_model_.apply(rows["x"])], fitted.predict(rows["x"]))
    return {name: values.tolist() for name, values in nodes.items()}


serve(policy_tree)
