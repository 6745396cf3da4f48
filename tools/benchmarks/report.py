"""Outcomes as a Markdown table and as a chart."""

import statistics
from dataclasses import asdict

MiB = 1 << 20

HEADER = (
    "| Work | Graph | Peer | Ratio | Spread | Floor, goal | Tiga s | First run s | Peer s "
    "| Tiga MiB | Peer MiB | Share of the limit | Own measure (floor, goal) |\n" + "|---" * 13 + "|"
)


def record(outcome, limits):
    """What the table and the chart need, as plain data."""
    row, seconds = outcome.row, statistics.median(outcome.ours.seconds)
    share = row.moved and row.moved(outcome.workload) / seconds / limits[row.limit]
    measure = row.measure and {
        "value": row.measure.of(outcome),
        **{name: getattr(row.measure, name) for name in ("unit", "floor", "goal")},
    }
    return {
        **{name: getattr(row, name) for name in ("name", "peer_name", "floor", "goal", "limit")},
        **{"graph": outcome.workload.kind, "ratios": outcome.ratios, "share": share},
        **{"ours": asdict(outcome.ours), "peer": asdict(outcome.peer), "measure": measure},
    }


def misses_floor(result):
    is_slow = result["floor"] and statistics.median(result["ratios"]) < result["floor"]
    measure = result.get("measure")
    return bool(is_slow or (measure and measure["value"] > measure["floor"]))


def line(result):
    ours, peer, ratios = result["ours"], result["peer"], result["ratios"]
    share = f"{result['share']:.0%} of {result['limit']}" if result["share"] else ""
    if result["limit"] == "disk":
        share += f"; read {ours['disk_bytes'] / 1e9:.0f} GB, peer {peer['disk_bytes'] / 1e9:.0f} GB"
    own = result.get("measure")
    cells = (
        *(result["name"], result["graph"], result["peer_name"]),
        f"**{statistics.median(ratios):.2f}**",
        f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "one run",
        f"{result['floor']}, {result['goal']}" if result["floor"] else "",
        *(f"{s:.3g}" for s in (statistics.median(ours["seconds"]), ours["first_seconds"])),
        f"{statistics.median(peer['seconds']):.3g}",
        *(str(side["peak_rss"] // MiB) for side in (ours, peer)),
        share,
        "**{value:.2f}** {unit} ({floor}, {goal})".format(**own) if own else "",
    )
    return f"| {' | '.join(cells)} |"


def chart(results, path):
    from matplotlib.figure import Figure

    labels = list(dict.fromkeys(f"{r['name']} / {r['peer_name']}" for r in results))
    figure = Figure(figsize=(8, 1 + 0.3 * len(labels)), layout="constrained")
    axes = figure.subplots()
    styles = {"rmat": ("R-MAT", "s", "C1"), "uniform": ("uniform", "o", "C0")}
    for result in results:
        place = labels.index(f"{result['name']} / {result['peer_name']}")
        label, marker, colour = styles.get(result["graph"], (None, "D", "C2"))
        axes.plot(statistics.median(result["ratios"]), place, marker, color=colour, label=label)
        if result["floor"]:
            span = [result["floor"], result["goal"]]
            axes.plot(span, [place] * 2, "|-", color="0.75", zorder=0, label="floor to goal")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="the peer's time over Tiga's", ylim=(len(labels) - 0.5, -0.5))
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16, 32]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(labels)), labels)
    axes.minorticks_off()
    handles, names = axes.get_legend_handles_labels()
    unique = dict(zip(names, handles, strict=True))
    axes.legend(unique.values(), unique.keys(), loc="lower left")
    figure.savefig(path, dpi=110)
