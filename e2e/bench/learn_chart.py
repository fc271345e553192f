"""Draws the curves of `learn`."""

from matplotlib.figure import Figure

UNITS = ("seconds", "rollouts")
SIDES = {"ours": ("agent-rl-harness", "tab:blue"), "baseline": ("TRL GRPOTrainer", "tab:orange")}


def draw(curves, score, path):
    """Draws a line for each seed of each side, over time and over rollouts."""
    figure = Figure(figsize=(9, 3), layout="constrained")
    by_time, by_rollouts = figure.subplots(1, 2, sharey=True)
    for axes, unit in zip((by_time, by_rollouts), UNITS, strict=True):
        axes.axhline(score, color="grey", linestyle=":", linewidth=1)
        axes.set(xlabel=unit.capitalize())
        axes.spines[["top", "right"]].set_visible(False)
        for side, seeds in curves.items():
            name, colour = SIDES[side]
            for seed, points in enumerate(seeds):
                places, scores = ([point[key] for point in points] for key in (unit, "score"))
                axes.plot(places, scores, color=colour, alpha=0.8, label=None if seed else name)
    by_time.set(ylabel="Held-out score", ylim=(0, 1))
    by_time.legend(frameon=False, loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
