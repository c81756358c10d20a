import numpy as np
from econml.dr import DRLearner
from econml.policy import DRPolicyTree
from protocol import serve
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import RidgeCV


def policy_tree(rows):
    fitted = DRPolicyTree(max_depth=2, random_state=0).fit(rows["y"], rows["arm"], X=rows["x"], groups=rows["group"])
    tree = fitted.policy_model_.tree_
    nodes = {"left": tree.children_left, "right": tree.children_right, "feature": tree.feature}
    nodes |= {"threshold": tree.threshold, "arm": tree.value[:, :, 0].argmax(axis=1)}
    assert np.array_equal(nodes["arm"][fitted.policy_model_.apply(rows["x"])], fitted.predict(rows["x"]))
    return {name: values.tolist() for name, values in nodes.items()}


def rewards(rows):
    """A doubly robust learner with ridge regressions, and the logging policy's even propensities."""
    nuisances = {"model_regression": RidgeCV(), "model_propensity": DummyClassifier(strategy="uniform")}
    fitted = DRLearner(**nuisances, model_final=RidgeCV(np.logspace(-1, 4, 11)), random_state=0)
    fitted.fit(rows["y"], rows["arm"], X=rows["x"])
    return np.pad(fitted.const_marginal_effect(rows["test_x"]), [(0, 0), (1, 0)]).tolist()


serve(policy_tree, rewards)
