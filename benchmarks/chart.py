"""Draws the JSON of compare.py as one SVG: python benchmarks/chart.py compare.json chart.svg."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"tailrace": "#0d9488", "vllm": "#94a3b8", "openvino": "#64748b"}

source, target = map(Path, sys.argv[1:])
report = json.loads(source.read_text())
workloads = report["workloads"]
names = list(report["servers"])

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tailrace", "font.size": 10})
size = (1.4 + 2.1 * len(workloads), 1.1 + 0.32 * len(names))
figure, panels = plt.subplots(
    1, len(workloads), figsize=size, sharey=True, squeeze=False, layout="constrained"
)
figure.suptitle(f"{report['model']}: output tokens per second", fontweight="bold")
for panel, workload in zip(panels[0], workloads, strict=True):
    for name in names:
        if run := report["servers"][name]["workloads"].get(workload):
            speed = run["tokens_per_second"]
            colour = COLOURS.get(name.split("-")[0], "#a8a29e")
            bar = panel.barh(name, speed, color=colour, alpha=0.6 if "int8" in name else 1)
            panel.bar_label(bar, fmt="%.1f" if speed < 100 else "%.0f", padding=3)
    panel.set(title=workload, xticks=[], xmargin=0.3)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.tick_params(left=False)
panels[0, 0].invert_yaxis()
figure.savefig(target, metadata={"Date": None})
