"""The README's chart of speed-ups."""

from matplotlib import pyplot, rcParams

COLOURS = {"fp32": "#2b6cb0", "bf16": "#dd6b20"}
TICKS = [0.5, 1, 2, 4, 8, 16, 32, 64, 128]


def draw(speedups, caption, path):
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "offroad", "font.size": 9})
    rows = [row for section, cases in speedups.items() for row in [(section, None), *cases.items()]]
    figure, axes = pyplot.subplots(figsize=(8, 0.8 + 0.24 * len(rows)), layout="constrained")
    for y, (_, by_dtype) in enumerate(rows):
        for i, (dtype, speedup) in enumerate((by_dtype or {}).items()):
            middle = y + 0.42 * (i - (len(by_dtype) - 1) / 2)
            bars = axes.barh(middle, speedup - 1, 0.4, left=1, color=COLOURS[dtype], label=dtype)
            axes.bar_label(
                bars, [f"{speedup:.2f}" if speedup < 2 else f"{speedup:.1f}"], padding=2, fontsize=7
            )
    axes.set_yticks(range(len(rows)), [name for name, _ in rows])
    for label, (_, by_dtype) in zip(axes.get_yticklabels(), rows, strict=True):
        label.set_fontweight("normal" if by_dtype else "bold")
    values = [speedup for _, by_dtype in rows for speedup in (by_dtype or {}).values()]
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    axes.set(xlim=(min(*values, 1) / 1.3, max(values) * 1.4), ylim=(len(rows) - 0.4, -0.6), xlabel=caption)
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.axvline(1, color="black", linewidth=0.8)
    handles = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    axes.legend(handles.values(), handles, frameon=False, loc="upper right")
    figure.savefig(path, metadata={"Date": None})
