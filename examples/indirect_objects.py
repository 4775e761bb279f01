"""What GPT-2's four S-inhibition heads pass on: the answer's position, and its token."""

from cfinterp import causal, experiments, hooks, tasks
from cfinterp.models import load_pretrained

NAMES = ["Mary", "John", "Tom", "James", "Dan", "Martin", "Amy", "Paul", "Sarah", "Kate", "Anna"]
PLACES = ["store", "park", "garden", "school", "office", "station"]
FRAMES = [  # what comes before the names, between them and the giver, and after the giver
    ("When", "went to the {},", "gave a drink to"),
    ("Then,", "went to the {}.", "gave a ring to"),
    ("Then,", "had a lot of fun at the {}.", "gave a book to"),
    ("Then,", "were working at the {}.", "decided to give a snack to"),
    ("After", "went to the {},", "gave a necklace to"),
    ("While", "were working at the {},", "gave a computer to"),
    ("Friends", "found a bone at the {}.", "gave it to"),
]


def names(one: int, step: int) -> tuple[str, str]:
    """Two different names."""
    return NAMES[one], NAMES[(one + 1 + step) % len(NAMES)]


world = causal.Graph(
    one=causal.Categorical([1] * len(NAMES)),
    step=causal.Categorical([1] * (len(NAMES) - 1)),
    place=causal.Categorical([1] * len(PLACES)),
    frame=causal.Categorical([1] * len(FRAMES)),
    token=causal.Bernoulli(0.5),  # which of the two names is the answer
    position=causal.Bernoulli(0.5),  # whether the answer comes second
)
task = tasks.from_template(
    "indirect_objects",
    world,
    "{opening} {first} and {second} {middle} {giver} {ending}",
    answer="token",
    words={
        "first": lambda one, step, token, position: names(one, step)[token ^ position],
        "second": lambda one, step, token, position: names(one, step)[1 - (token ^ position)],
        "giver": lambda one, step, token: names(one, step)[1 - token],
        "token": lambda one, step, token: " " + names(one, step)[token],
        "opening": lambda frame: FRAMES[frame][0],
        "middle": lambda frame, place: FRAMES[frame][1].format(PLACES[place]),
        "ending": lambda frame: FRAMES[frame][2],
    },
)

if __name__ == "__main__":
    heads = [hooks.Site("z", *at) for at in [(7, "query", (3, 9)), (8, "query", (6, 10))]]
    found = experiments.explain(load_pretrained("gpt2"), task=task, sites=[heads])
    print(found.sites[["explained", "equation"]].to_string())
    print(found.terms[["term", "coefficient", "low", "high"]])
