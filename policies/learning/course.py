from policies.learning.cross_fitting import CrossFitting

Course = CrossFitting
