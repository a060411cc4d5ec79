"""Turn a results file into the tables and the plot of a Markdown page."""

import argparse
from pathlib import Path

from bench import results as results_file
from bench import tables
from bench.cases import CASES
from bench.results import Results

COLOURS = {"ours": "#009e73", "expert": "#0072b2", "pykeen": "#d55e00"}
MARKERS = {"ours": "D", "expert": "o", "pykeen": "s"}


def replace_section(page: str, name: str, text: str) -> str:
    """Put ``text`` between the markers of ``name``, which are added at the end if the page lacks them."""
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    if begin not in page and end not in page:
        page = f"{page.rstrip()}\n\n{begin}\n{end}\n".lstrip()
    before, _, rest = page.partition(begin)
    if end not in rest:
        raise ValueError(f"the page must have {begin} and then {end}")
    return f"{before}{begin}\n{text}\n{end}{rest.partition(end)[2]}"


def plot(results: Results, jobs: list[str], path: Path) -> None:
    """A column per job: speed-up over each peer above, peak memory below."""
    from matplotlib.figure import Figure

    models = [model for model in CASES if any(model in tables.rows(results, job) for job in jobs)]
    figure = Figure(figsize=(1.5 + 2.6 * len(jobs), 2.5 + 0.36 * len(models)), layout="constrained")
    axes = figure.subplots(2, len(jobs), sharey=True, sharex="row", squeeze=False)
    for job, speed, memory in zip(jobs, *axes, strict=True):
        found = tables.rows(results, job)
        for side, colour in COLOURS.items():
            style = {"color": colour, "marker": MARKERS[side], "markersize": 4.5, "linestyle": ""}
            ratios = [tables.speedup(found.get(model, {}), side) for model in models]
            peaks = [found.get(model, {}).get(side, {}).get("bytes") for model in models]
            if side != "ours":
                speed.plot(ratios, models, **style)
            megabytes = [None if peak is None else max(1, peak / 1e6) for peak in peaks]
            memory.plot(megabytes, models, label=tables.NAMES.get(side, side), **style)
        speed.axvline(1, color="black", linewidth=0.8)
        speed.set(title=job, xlabel="our speed-up over the peer")
        memory.set(xlabel="peak MB (PyKEEN: one batch)")
        for panel in (speed, memory):
            panel.set(xscale="log", ylim=(len(models) - 0.5, -0.5))
            panel.xaxis.set_major_formatter("{x:g}")
            panel.tick_params(which="minor", labelbottom=False)
            panel.grid(alpha=0.3)
    figure.legend(*axes[1, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"{results['setup']['graph']} on {results['setup']['hardware']}")
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__)
    parser.add_argument("results", type=Path, help="a file that `bench` or `bench.sample` saved")
    parser.add_argument("--page", type=Path, default=Path("docs/performance.md"))
    parser.add_argument("--plot", default="rank,triples,candidates,loss", help="the jobs to plot")
    options = parser.parse_args(arguments)
    if not options.results.is_file():
        parser.error(f"{options.results} is not a file")
    results, name = results_file.load(options.results), options.results.stem
    commands = "\n".join(results["commands"])
    parts = [f"```sh\n{commands}\n```", tables.markdown(results)]
    options.page.parent.mkdir(parents=True, exist_ok=True)
    plotted = [] if tables.is_sample(results) else options.plot.split(",")
    if jobs := [job for job in plotted if tables.rows(results, job)]:
        image = options.page.with_name(f"{options.page.stem}-{name}.png")
        plot(results, jobs, image)
        parts.insert(0, f"![Speed-up and peak memory per model]({image.name})")
    page = options.page.read_text() if options.page.exists() else ""
    options.page.write_text(replace_section(page, name, "\n\n".join(parts)))


if __name__ == "__main__":
    main()
