// Drawing plots, and trials as dots. All plots are SVG, as a browser may have no WebGL.

const MANY_POINTS = 1000;
const SCORE_BANDS = 5;
const KEPT_IN_COLOUR = 6;
const DISTINCT_COLOURS = [
  ...["#e8780c", "#8b5cf6", "#0f9d6b", "#db2777", "#0891b2", "#a16207"],
  ...["#3b82f6", "#dc2626", "#65a30d", "#c026d3"],
];
const narrowWindow = matchMedia("(max-width: 640px)");

// Plots are drawn one at a time, with a pause between them, so that the page stays responsive.
const queue = new Set();

// A plot is not redrawn under a drag.
let isPointerDown = false;
addEventListener("pointerdown", () => (isPointerDown = true), true);
addEventListener("pointermove", (event) => (isPointerDown = event.buttons > 0), true);
for (const end of ["pointerup", "pointercancel"]) {
  addEventListener(end, () => (isPointerDown = false), true);
}

function drawNext() {
  if (isPointerDown) return setTimeout(drawNext, 50);
  const [holder] = queue;
  const began = performance.now();
  try {
    if (holder.isConnected) draw(holder);
  } finally {
    queue.delete(holder);
    if (queue.size) setTimeout(drawNext, 10 + (performance.now() - began) / 2);
  }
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
function plot(kind, { height = 280, points, ...more }, make) {
  const [stamp, key] = [`${scope.stamp} ${view.version}`, keyHere("plot")];
  return element("div", {
    className: `plot ${kind}`,
    style: `height: ${height}px`,
    described: { height, make, key },
    onShown() {
      if (this.stamp === stamp) return;
      this.stamp = stamp;
      points > MANY_POINTS ? viewportObserver.observe(this) : enqueue(this);
    },
    onDiscarded() {
      viewportObserver.unobserve(this);
      Plotly.purge(this);
    },
    ...more,
  });
}

// A zoom holds for as long as its axis shows the same thing on the same scale.
const zoomKey = (holder, name, each) =>
  `${holder.described.key} ${name} ${each.type} ${each.title?.text}`;
const AXES = ["xaxis", "yaxis"];

function resetZoom(holder) {
  AXES.forEach((name) => view.note(zoomKey(holder, name, holder.layout[name]), null));
  enqueue(holder);
}

function draw(holder) {
  viewportObserver.unobserve(holder);
  const { height, make, key } = holder.described;
  const [made, layout] = make();
  const isFirst = !holder.traces;
  const hidden = view.get(`${key} hidden`, []);
  holder.traces = made.filter((trace) => trace.x.length);
  for (const name of AXES) {
    const range = view.get(zoomKey(holder, name, layout[name]));
    if (range) layout[name] = { ...layout[name], range: [...range] };
  }
  setTicks(layout, holder.traces);
  const reset = { name: "Reset axes", icon: Plotly.Icons.home, click: resetZoom };
  Plotly.react(
    holder,
    holder.traces.map(({ items, ...trace }) => ({
      hoverinfo: items ? "none" : "skip",
      visible: hidden.includes(trace.name) ? "legendonly" : true,
      ...trace,
    })),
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
      dragmode: holder.layout?.dragmode ?? "zoom",
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "reversed" },
      ...layout,
    },
    {
      responsive: true,
      displaylogo: false,
      doubleClick: false,
      showTips: false,
      modeBarButtons: [
        layout.dragmode === false ? ["toImage"] : ["toImage", "zoom2d", "pan2d", reset],
      ],
    },
  );
  if (isFirst) listenTo(holder);
}

function listenTo(holder) {
  const itemAt = ({ points: [point] }) => holder.traces[point.curveNumber].items[point.pointNumber];
  holder.on("plotly_hover", (hover) => {
    const item = itemAt(hover);
    showTooltip(item.explain?.(hover.points[0]) ?? trialSummary(item.trial), hover.event);
  });
  holder.on("plotly_unhover", hideTooltip);
  holder.on("plotly_click", (click) => {
    if (itemAt(click).trial && !holder.hasBrushed) showTrial(itemAt(click).trial);
  });
  holder.on("plotly_doubleclick", () => resetZoom(holder));
  holder.on("plotly_restyle", () => {
    const hidden = holder.data.filter((trace) => trace.visible === "legendonly");
    view.note(
      `${holder.described.key} hidden`,
      hidden.map((trace) => trace.name),
    );
  });
  holder.on("plotly_relayout", (change) => {
    const moved = AXES.filter((name) =>
      Object.keys(change).some((k) => k.startsWith(`${name}.range`)),
    );
    for (const name of moved) {
      view.note(zoomKey(holder, name, holder.layout[name]), [...holder.layout[name].range]);
    }
    if (moved.some((name) => needsTicks(holder.layout[name]))) enqueue(holder);
  });
}

// The order in which groups of trials are drawn, so that the kept trials end up on top.
const LAYERS = [
  "unstarted",
  "stopped",
  "error",
  "diverged",
  "pruned",
  "paused",
  "running",
  "finished",
  "kept",
];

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

// The trials in bands of equally many, by their first objective, as [name, colour, trials]. The
// best band comes last, and is drawn on top.
function bandsByScore(trials) {
  const isScored = (trial) => Number.isFinite(trial.scores[0]) && trial.status !== "error";
  const sign = trials[0]?.step.objectives[0][1] === "max" ? -1 : 1;
  const scored = trials.filter(isScored).sort((a, b) => sign * (a.scores[0] - b.scores[0]));
  const places = new Map(scored.map((trial, i) => [trial.scores[0], i]).reverse()); // ties share one
  const bandOf = (trial) => Math.floor((SCORE_BANDS * places.get(trial.scores[0])) / scored.length);
  const bands = [...grouped(scored, bandOf)].map(([band, group]) => {
    const ends = new Set([group[0], group.at(-1)].map((trial) => figure(trial.scores[0])));
    return [[...ends].join(" to "), colour(`score-${band}`), group];
  });
  const others = [
    ...grouped(
      trials.filter((trial) => !isScored(trial)),
      (trial) => trial.status,
    ),
  ];
  return [
    ...others.map(([name, group]) => [statusWord(name), colour(name), group]),
    ...bands.reverse(),
  ];
}

const scaleChoice = () => choose("Scale", ["linear", "log"]);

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
  const [rest, strip] =
    edge === "top"
      ? [
          [0, 0.88],
          [0.9, 1],
        ]
      : [
          [0.12, 1],
          [0, 0.1],
        ];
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
  const sized = element("div", { style: `min-width: ${pixels}px` }, drawn);
  return element("div", { className: "wide", ...keepingScroll(keyHere("scroll")) }, sized);
}
