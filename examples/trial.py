"""A drug trial with a confounder: older patients get higher doses, and have higher blood pressure."""

from cfinterp import causal, tasks

world = causal.Graph(
    effect=causal.Normal(-2, 1, shared=True),  # drawn once for each prompt
    age=causal.Normal(50, 10),  # drawn once for each example
    u_dose=causal.Normal(0, 1.5),
    u=causal.Normal(0, 4),
    dose=lambda age, u_dose: 5 + 0.13 * (age - 50) + u_dose,
    bp=lambda effect, dose, age, u: 135 + effect * dose + 0.5 * (age - 50) + u,
)
tasks.from_graph("trial", world, observed=["age", "dose", "bp"], intervene="dose", outcome="bp")
