"""The private names of LightGBM that Redan uses, all of them attributes in a saved object."""

MODEL_TEXT = "_handle"
FITTING_STATE = ("_best_score", "_evals_result")
