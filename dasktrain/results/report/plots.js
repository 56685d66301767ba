// Drawing plots, and trials as dots. All plots are SVG, as a browser may have no WebGL.

const MANY_POINTS = 1000;
const DISTINCT_COLOURS = ["#e8780c", "#7c3aed", "#0f9d6b", "#db2777", "#0891b2", "#a16207"];
const narrowWindow = matchMedia("(max-width: 640px)");

// Plots are drawn one at a time, with a pause between them, so that the page stays responsive.
const queue = new Set();

function drawNext() {
  const [holder] = queue;
  queue.delete(holder);
  if (queue.size) setTimeout(drawNext, 10);
  if (holder.isConnected) holder.draw();
}

function enqueue(holder) {
  if (!queue.size) setTimeout(drawNext);
  queue.add(holder);
}

const viewportObserver = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && enqueue(entry.target)),
  { rootMargin: "200px" },
);

// An element that holds a plot. `make` returns [traces, layout]. A trace's `items` have an entry
// for each point, with the `trial` that a click opens and, optionally, `explain` for the tooltip.
// A plot of many points is not drawn until it is scrolled near the viewport.
function plot(kind, { height = 280, points }, make) {
  const holder = element("div", { className: `plot ${kind}`, style: `height: ${height}px` });
  let traces;
  const itemAt = ({ points: [point] }) => traces[point.curveNumber].items[point.pointNumber];

  holder.draw = () => {
    viewportObserver.unobserve(holder);
    const [made, layout] = make();
    const isFirst = !traces;
    traces = made.filter((trace) => trace.x.length);
    setTicks(layout, traces);
    Plotly.react(
      holder,
      traces.map(({ items, ...trace }) => ({ hoverinfo: items ? "none" : "skip", ...trace })),
      {
        height,
        margin: { l: 50, r: 12, t: 36, b: 40 },
        font: {
          family: getComputedStyle(document.body).fontFamily,
          size: 12,
          color: colour("quiet"),
        },
        paper_bgcolor: colour("card"),
        plot_bgcolor: colour("card"),
        hovermode: "closest",
        legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "reversed" },
        ...layout,
      },
      {
        responsive: true,
        displaylogo: false,
        modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
      },
    );
    if (!isFirst) return;
    holder.on("plotly_hover", (hover) => {
      const item = itemAt(hover);
      showTooltip(item.explain?.(hover.points[0]) ?? trialSummary(item.trial), hover.event);
    });
    holder.on("plotly_relayout", (change) => followZoom(holder, change));
    holder.on("plotly_unhover", hideTooltip);
    holder.on("plotly_click", (click) => itemAt(click).trial && showTrial(itemAt(click).trial));
  };
  holder.redraw = () => (points > MANY_POINTS ? viewportObserver.observe(holder) : enqueue(holder));
  holder.redraw();
  return holder;
}

// The order in which groups of trials are drawn, so that the kept trials end up on top.
const LAYERS = ["unstarted", "stopped", "error", "pruned", "paused", "running", "finished", "kept"];

function layers(trials) {
  const groups = grouped(trials, (trial) => (trial.rank ? "kept" : trial.status));
  return LAYERS.filter((name) => groups.has(name)).map((name) => [name, groups.get(name)]);
}

// `spread` gives the length of a trial's error bar, if it has one.
function dots(trials, x, y, spread = () => null) {
  const placed = trials.filter((trial) => Number.isFinite(x(trial)) && Number.isFinite(y(trial)));
  const small = placed.length > 300;
  return layers(placed).map(([name, group]) => ({
    name: statusWord(name),
    mode: "markers",
    x: group.map(x),
    y: group.map(y),
    items: group.map((trial) => ({ trial })),
    marker: {
      color: colour(name),
      size: name === "kept" ? 10 : small ? 4 : 7,
      opacity: name === "kept" ? 1 : 0.7,
    },
    error_y: {
      visible: !small && group.some(spread),
      array: group.map((trial) => spread(trial) ?? 0),
      color: colour(name),
      thickness: 1,
      width: 0,
    },
  }));
}

const scaleChoice = (onchange) => choose("Scale", ["linear", "log"], onchange);

const fitsScale = (value, scale) => Number.isFinite(value) && (scale !== "log" || value > 0);

// Adds a strip of crosses along the top or bottom edge of a plot, for what has no place on its y
// axis. Each mark has an `x`, a `name` for the legend, a `colour` and an `item`.
function withEdge([traces, layout], marks, edge) {
  if (!marks.length) return [traces, layout];
  const crosses = [...grouped(marks, (mark) => mark.name)].map(([name, group]) => ({
    name,
    mode: "markers",
    yaxis: "y2",
    x: group.map((mark) => mark.x),
    y: group.map(() => 0),
    items: group.map((mark) => mark.item),
    marker: { symbol: "x-thin", size: 7, line: { width: 1.6, color: group[0].colour } },
  }));
  const [rest, strip] = edge === "top" ? [[0, 0.88], [0.9, 1]] : [[0.12, 1], [0, 0.1]];
  const yaxis2 = axis("", {
    domain: strip,
    range: [-1, 1],
    fixedrange: true,
    tickvals: [0],
    ticktext: ["none"],
  });
  const xaxis = { ...layout.xaxis, anchor: edge === "top" ? "y" : "y2" };
  const yaxis = { ...layout.yaxis, domain: rest };
  return [[...crosses, ...traces], { showlegend: true, ...layout, xaxis, yaxis, yaxis2 }];
}

const worseEdge = (step, metric) =>
  step.objectives.some(([name, way]) => name === metric && way === "max") ? "bottom" : "top";

// The name and colour of the mark for a value that does not fit the scale.
const misfit = (value) =>
  Number.isFinite(value)
    ? { name: "0 or less", colour: colour("quiet") }
    : { name: "NaN or ∞", colour: colour("lost") };

// In a narrower window the plot scrolls sideways, and its labels keep their room.
function atLeastWide(pixels, drawn) {
  drawn.style.minWidth = `${pixels}px`;
  return element("div", { className: "wide" }, drawn);
}
