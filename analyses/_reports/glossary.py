"""The terms and table columns that reports define. A report prints only those that it uses."""

TERMS = {
    "head": 'An attention head. "Head 1.0" is head 0 of layer 1. Both are counted from 0.',
    "abduction share": "How much of the gap between the index-blind and the Bayes error the model "
    "closes. 1 is optimal, and 0 or less is no evidence of abduction.",
    "index slope": "When only z changes, the slope of the change in the prediction on the change "
    "in the Bayes prediction. 1 is optimal, and 0 means that the model ignores z.",
    "abduction score": "The attention from the index token, or from the query, to y_z.",
    "abduction x score": "The attention from the index token, or from the query, to x_z.",
    "induction score": "The attention from a repeated token to the token that followed its earlier "
    "copy. A head that scores high is an induction head.",
    "previous-token score": "The attention from each token to the one just before it.",
    "duplicate-token score": "The attention from a repeated token to its earlier copies.",
    "copying score": "From −1 to 1, how far a head raises the logit of the token that it attends "
    "to. It is read from the eigenvalues of the head's OV circuit.",
    "aligned score": "The attention to the factual counterpart of the value being predicted.",
    "delimiter score": "The attention to the delimiter between the two trajectories.",
    "decaying score": "The overlap of a token's attention with a geometric decay from its own "
    "position, and 0 where another position gets more attention than its own.",
    "robot score": "The attention from the program's actions to the robot's starting cell.",
    "chance": "What a head would get by attending equally to every token that it can see.",
    "residual stream": "The vector at each token that every layer reads from and adds to.",
    "probe": "A small model that is fitted to predict a variable from activations, and is scored "
    "on prompts that it was not fitted on.",
    "untrained": "The same model with the random weights that it had before training.",
    "R²": "The share of a variable's variance that a probe explains. 1 is perfect, and 0 is no "
    "better than its mean.",
    "attention-only": "A transformer without MLPs.",
    "mlp-only": "A transformer without attention, in which no token can see another.",
}

INTERVAL = "The ends of the 95% interval of the figure to their left."
COLUMNS = {
    "low": INTERVAL,
    "high": INTERVAL,
    "rise in error": "The error with the head ablated minus the error with the model intact, on "
    "the same prompts.",
    "mse": "The mean squared error.",
    "from": "The tokens whose attention is measured.",
    "to": "The tokens that they attend to.",
    "attention": "The mean share of their attention that goes there.",
}


def score_name(kind: str) -> str:
    """What the glossary calls a kind of head score, such as "previous-token score"."""
    return f"{kind.replace('_token', '-token').replace('_', ' ')} score"
